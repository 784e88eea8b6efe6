"""Turns a recipe into a Transformers configuration."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from typing import Any

import transformers

from vllm_conformance.core.errors import UsageError
from vllm_conformance.models.catalogue import starting_point
from vllm_conformance.models.child import internlm2
from vllm_conformance.models.child.shrinking import parameters, shrunk, shrunk_whole, stated
from vllm_conformance.models.recipes import Recipe

# What a recipe gets unless it says otherwise, wherever its architecture has the parameter.
DEFAULTS = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 1024,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
LENGTH_NAMES = ("max_position_embeddings", "max_target_positions")
WINDOW_NAMES = ("sliding_window", "attention_chunk_size")


def lengthen(config: Any, length: int) -> None:
    """Let a model take `length` tokens. Its window and the length that its RoPE was made for grow in proportion."""
    text = config.get_text_config()
    name = next((name for name in LENGTH_NAMES if getattr(text, name, None)), None)
    if not name or getattr(text, name) >= length:
        return
    growth = 2 ** math.ceil(math.log2(length / getattr(text, name)))
    for each in (name, *WINDOW_NAMES):
        if getattr(text, each, None):
            setattr(text, each, getattr(text, each) * growth)
    rope = getattr(text, "rope_parameters", None) or {}
    for table in (rope, *(each for each in rope.values() if isinstance(each, dict))):
        # LongRoPE derives its factor from the two lengths, so it needs no help.
        if "original_max_position_embeddings" in table and table.get("rope_type") != "longrope":
            table["original_max_position_embeddings"] *= growth


def override(config: Any, overrides: Mapping[str, Any]) -> None:
    """What `hf_overrides` means: a table updates a nested configuration, and replaces any other value."""
    for name, value in overrides.items():
        if isinstance(nested := getattr(config, name, None), transformers.PreTrainedConfig):
            override(nested, value)
        else:
            setattr(config, name, copy.deepcopy(value))
    if overrides and getattr(config, "rope_parameters", None):
        config.standardize_rope_params()


def started(config_class: Any) -> Any:
    """The class's default configuration, with its own starting point and that of its language model."""
    own = starting_point(config_class.model_type)
    if text := getattr(config_class(**copy.deepcopy(own)), "text_config", None):
        own["text_config"] = stated(text) | starting_point(text.model_type) | {"model_type": text.model_type}
    return config_class(**copy.deepcopy(own))


def classless(values: Mapping[str, Any]) -> Any:
    """A configuration whose class only vLLM has."""
    config = transformers.PreTrainedConfig()
    vars(config).update(
        {name: classless(each) if name.endswith("text_config") and each else each for name, each in values.items()}
    )
    return config


def build_config(recipe: Recipe) -> Any:
    if not recipe.has_reference:
        return classless(recipe.config)
    model_type = "llama" if recipe.model_type == internlm2.MODEL_TYPE else recipe.model_type
    if model_type not in transformers.CONFIG_MAPPING:
        raise UsageError(
            f"Transformers {transformers.__version__} has no model_type {recipe.model_type!r}; "
            "a recipe cannot use remote code"
        )
    config_class = transformers.CONFIG_MAPPING[model_type]
    known = parameters(config_class)
    given = copy.deepcopy(dict(recipe.config))
    unknown = sorted(given.keys() - known)
    if unknown and not recipe.shrink:
        raise UsageError(
            f"{recipe.model_type} has no parameter {', '.join(unknown)}; valid: {', '.join(sorted(known))}"
        )
    try:
        if recipe.shrink:
            full = config_class(**given) if given else started(config_class)
            return (shrunk_whole if recipe.architecture else shrunk)(full, DEFAULTS)
        if "text_config" in known:
            given["text_config"] = DEFAULTS | given.get("text_config", {})
        return config_class(
            **{key: value for key, value in DEFAULTS.items() if key in known} | given | dict(recipe.extra_config)
        )
    except Exception as error:
        raise UsageError(f"Transformers refuses the {recipe.model_type} configuration: {error}") from error
