"""Reads what the suite must know of a checkpoint from its configuration."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

import transformers

from vllm_conformance.core.errors import UsageError
from vllm_conformance.core.traits import Trait
from vllm_conformance.models.checkpoint import DEQUANTIZED, Checkpoint
from vllm_conformance.models.child import configs, sentence_transformers, shrinking, tasks
from vllm_conformance.models.recipes import Model

# Their positions count from just after the padding token.
OFFSET_POSITIONS = ("roberta", "xlm-roberta", "camembert")
ACTIVATION_NAMES = ("sbert_ce_default_activation_function", "sentence_transformers", "problem_type")
JUDGED = "it judges models that generate text, from text, images or Whisper's audio, and that embed or classify text"


def describe(folder: Path, whole: Any, model: Model) -> Checkpoint:
    if whole.is_encoder_decoder and whole.model_type != "whisper":
        raise _cannot_judge(model, whole)
    config, pooling = whole.get_text_config(), _pooling(folder, whole, model)
    layer_types = tuple(getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ())
    heads = getattr(config, "num_attention_heads", None)
    latent = getattr(config, "kv_lora_rank", None)
    head_size = None if latent or not heads else config.to_dict().get("head_dim") or config.hidden_size // heads
    traits: dict[Trait, object] = {
        "encoder-decoder": whole.is_encoder_decoder,
        "moe": any(getattr(config, name, 0) for name in shrinking.EXPERT_COUNTS),
        "mla": latent,
        "sparse": getattr(config, "index_topk", None),
        "recurrent": any("mamba" in kind or "linear" in kind for kind in layer_types) or not heads,
        "gated-delta": getattr(config, "linear_num_value_heads", None),
        "alibi": _has_alibi(config),
        "unaligned-heads": head_size and head_size % 32,
        **dict.fromkeys(model.kinds, True),
    }
    stops = [getattr(config, "eos_token_id", None)]
    with contextlib.suppress(OSError):
        stops.append(transformers.GenerationConfig.from_pretrained(folder).eos_token_id)
    eos = {token for stop in stops if stop is not None for token in (stop if isinstance(stop, list) else [stop])}
    scheme = getattr(whole, "quantization_config", None) or {}
    rope = getattr(config, "rope_parameters", None) or {}
    kv_heads = config.to_dict().get("num_key_value_heads") or heads or 0
    cached = latent + config.qk_rope_head_dim if latent else 2 * kv_heads * head_size if head_size else 0
    return Checkpoint(
        path=str(folder),
        vocabulary=config.vocab_size,
        eos=tuple(sorted(eos)),
        max_length=_length(folder, config),
        head_size=head_size,
        window=getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None),
        layer_types=layer_types,
        traits=frozenset(trait for trait, holds in traits.items() if holds),
        task=tasks.task_for(whole, model.kinds, pooling).name,
        rope_switch=rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None,
        heads=heads or 0,
        model_type=whole.model_type,
        state_chunk=getattr(config, "mamba_chunk_size", None) or getattr(config, "chunk_size", None) or 1,
        cache_values_per_token=cached * getattr(config, "num_hidden_layers", 0),
        quantization=scheme.get("format" if "config_groups" in scheme else "quant_method", ""),
        has_dequantized=(folder / DEQUANTIZED).is_dir(),
        pooling=pooling,
        bidirectional=bool(pooling) and _is_bidirectional(whole),
        padding=getattr(config, "pad_token_id", None),
        own_activation=any(getattr(config, name, None) for name in ACTIVATION_NAMES),
        has_soft_cap=bool(getattr(config, "attn_logit_softcapping", None)),
        has_segments=getattr(config, "type_vocab_size", 0) > 1,
        encoder_length=getattr(whole, "max_source_positions", 0) if whole.is_encoder_decoder else 0,
    )


def _has_alibi(config: Any) -> bool:
    switches = (getattr(owner, "alibi", False) for owner in (config, getattr(config, "attn_config", None)))
    return config.model_type == "bloom" or any(switches) or getattr(config, "position_embedding_type", "") == "alibi"


def _pooling(folder: Path, config: Any, model: Model) -> str:
    if model.recipe or "pooling" not in model.kinds:
        return model.recipe.pooling if model.recipe else ""
    architecture = next(iter(config.architectures or ()), "")
    if architecture.endswith("ForSequenceClassification"):
        return "classify"
    if config.model_type == "clip":
        return "text-and-image"
    if not (hasattr(config, "vocab_size") and architecture.endswith(("Model", "ForMaskedLM", "ForCausalLM"))):
        raise _cannot_judge(model, config)
    return sentence_transformers.read_pooling(folder) or ("cls" if _is_bidirectional(config) else "last")


def _is_bidirectional(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING or getattr(config, "is_causal", True) is False


def _length(folder: Path, config: Any) -> int | None:
    positions: int | None = next(filter(None, (getattr(config, name, None) for name in configs.LENGTH_NAMES)), None)
    if positions and config.model_type in OFFSET_POSITIONS:
        positions -= config.pad_token_id + 1
    return min(filter(None, (positions, sentence_transformers.stated_length(folder))), default=None)


def _cannot_judge(model: Model, config: Any) -> UsageError:
    kind = next(iter(config.architectures or ()), config.model_type)
    return UsageError(f"the suite cannot judge {model.selector}, which is a {kind}: {JUDGED}")
