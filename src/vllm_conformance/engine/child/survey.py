"""Finds for each registered architecture a tiny model, or the reason why it has none."""

from __future__ import annotations

import contextlib
import difflib
from dataclasses import replace
from typing import Any

from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto

from vllm_conformance.internals import registry
from vllm_conformance.models.architectures import Architecture
from vllm_conformance.models.catalogue import guesses
from vllm_conformance.models.child import configs, shrinking, vision

# Transformers' tables of classes, each with the pooling of the models that are built from it.
TABLES = {
    "MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES": "",
    "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES": "",
    "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES": "classify",
    "MODEL_MAPPING_NAMES": "mean",
}
# The built-in models that run these, some through the drafting heads that `speculation` builds for them.
BUILT_IN = {
    "CLIPModel": "clip",
    "LlavaForConditionalGeneration": "llava",
    "Qwen2_5_VLForConditionalGeneration": "qwen2_5_vl",
    "Idefics3ForConditionalGeneration": "idefics3",
    "WhisperForConditionalGeneration": "whisper",
    "InternLM2ForCausalLM": "internlm2",
    "EagleLlamaForCausalLM": "llama",
    "Eagle3LlamaForCausalLM": "qwen2",
    "MiMoMTPModel": "qwen2",
    "RobertaForMaskedLM": "roberta-cls",
}
NOT_BUILT = {
    "speculative decoding": "the suite builds no drafter of this design",
    "transformers backend": "it is vLLM's wrapper for Transformers' code, and no design of its own",
    "token classification": "the suite does not judge labels for each token",
    "late interaction": "the suite does not judge late interaction",
    "reward": "Transformers has no such reward model",
}
NO_CONFIG = "neither Transformers nor vLLM has its configuration"
NO_POOLING = "Transformers has no such model of text, and only models that generate are held to themselves"


def survey() -> list[Architecture]:
    counterparts = _counterparts()
    found = [_architecture(each, counterparts) for each in registry.architectures()]
    # A name without a good model takes the best one with its class. One wrapper serves many of Transformers' models.
    models = {
        each.implementation: each.served_by or each.name
        for each in sorted(found, key=lambda each: bool(each.guessed_config))[::-1]
        if (each.model_type or each.served_by) and ":Transformers" not in each.implementation
    }
    return [
        replace(each, model_type="", guessed_config={}, why_not="", served_by=other)
        if (other := models.get(each.implementation, each.name)) != each.name and (each.why_not or each.guessed_config)
        else each
        for each in found
    ]


def _counterparts() -> dict[str, tuple[str, str]]:
    """By a class's name in lower case, as the two libraries differ in that: its model type and its pooling."""
    candidates: dict[str, list[tuple[str, str]]] = {}
    for table, pooling in TABLES.items():
        for model_type, name in getattr(modeling_auto, table, {}).items():
            candidates.setdefault(str(name).lower(), []).append((model_type, pooling))
    return {name: _likest(name, own) for name, own in candidates.items()}


def _likest(name: str, candidates: list[tuple[str, str]]) -> tuple[str, str]:
    """A class may also serve other model types, such as the one that only wraps its own."""
    return max(candidates, key=lambda each: ("_text" in each[0], _likeness(name, each[0])))


def _likeness(architecture: str, name: str) -> float:
    return difflib.SequenceMatcher(a=architecture.lower().partition("for")[0], b=name.lower()).ratio()


def _architecture(entry: registry.Registered, counterparts: dict[str, tuple[str, str]]) -> Architecture:
    bare = Architecture(
        entry.name,
        f"{entry.module}:{entry.class_name}",
        not entry.sources,
        entry.has_code_per_vendor,
        "multimodal" in entry.uses,
    )
    if entry.name in BUILT_IN:
        return replace(bare, served_by=BUILT_IN[entry.name])
    if why_not := next((NOT_BUILT[use] for use in NOT_BUILT if use in entry.uses), ""):
        return replace(bare, why_not=why_not)
    model_type, pooling = counterparts.get(entry.name.lower(), ("", ""))
    if model_type and not (pooling and CONFIG_MAPPING[model_type].sub_configs):
        is_encoder = model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        pooling = "last" if pooling == "mean" and not is_encoder else pooling
        return replace(bare, model_type=model_type, pooling=pooling, sees=model_type in vision.DESIGNS)
    if entry.uses & {"embedding", "sequence classification"} and not entry.uses & {"text generation", "multimodal"}:
        return replace(bare, why_not=NO_POOLING)
    if config := _guessed_config(entry):
        return replace(bare, model_type=config["model_type"], guessed_config=config)
    return replace(bare, why_not=NO_CONFIG)


def _guessed_config(entry: registry.Registered) -> dict[str, Any]:
    """From vLLM's own class for it. A model of text that has none gets Llama's, which most of those follow."""
    classes = sorted(entry.config_classes(), key=lambda each: -_likeness(entry.name, each.__name__))
    read = {name: value for name, value in guesses().items() if name in entry.words}
    if not (classes or "multimodal" in entry.uses or entry.has_code_per_vendor):
        return {"model_type": "llama", **configs.DEFAULTS, "head_dim": 32, **read}
    with contextlib.suppress(Exception):  # There may be no class, and its defaults need not describe any model.
        small = shrinking.shrunk_whole(configs.started(classes[0]), configs.DEFAULTS)
        return {**small.to_dict(), "model_type": classes[0].model_type}
    return {}
