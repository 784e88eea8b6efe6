"""Shrinks a full-size configuration, keeping its head size, layer pattern and scaling."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

from vllm_conformance.models.child.layer_pattern import DEPTHS, first_layers

# Architectures spell the same parameter in many ways.
WIDTHS = ("hidden_size", "n_embd", "d_model", "word_embed_proj_dim", "block_dim", "conv_dim")
# What a tower hands to the language model.
OUT_WIDTHS = ("out_hidden_size", "output_dim", "projection_dim", "text_hidden_size", "output_proj_dims")
HEADS = ("num_attention_heads", "n_head", "n_heads", "decoder_attention_heads", "encoder_attention_heads")
KV_HEADS = ("num_key_value_heads", "num_kv_heads")
EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
CHOSEN_EXPERTS = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "moe_k",
    "moe_topk",
    "top_k_experts",
    "moe_top_k",
)
MLP_WIDTHS = (
    "intermediate_size",
    "intermediate_size_mlp",
    "prefix_dense_intermediate_size",
    "ffn_dim",
    "ffn_hidden_size",
    "n_inner",
    "decoder_ffn_dim",
    "encoder_ffn_dim",
)
INNER_WIDTHS = (
    "moe_intermediate_size",
    "shared_intermediate_size",
    "shared_expert_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "expert_ffn_hidden_size",
    "expert_hidden_dim",
    "moe_latent_size",
    "q_lora_rank",
    "o_lora_rank",
    "hidden_size_per_layer_input",
)
WINDOWS = ("sliding_window", "sliding_window_size", "floor_scale")
LENGTHS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")
# Unlike any inner width, so that a matrix's shape tells which side faces the residual stream.
FREE_WIDTH = 192
# Shorter than a block, and no divisor of one.
WINDOW = 40
# The most that each may be. None and 0, which switch a mechanism off, stay.
CEILINGS = {
    **dict.fromkeys(EXPERT_COUNTS, 8),
    **dict.fromkeys(CHOSEN_EXPERTS, 2),
    **dict.fromkeys(INNER_WIDTHS, 128),
    **dict.fromkeys(WINDOWS, WINDOW),
    # vLLM needs whole blocks in a chunk of local attention.
    "attention_chunk_size": 256,
    # Sums of scores over groups of experts can tie, however far apart the scores are.
    **dict.fromkeys(("n_group", "num_expert_group", "topk_group"), 1),
    # A Mamba chunk must divide the engine's prefill chunk.
    **dict.fromkeys(("mamba_chunk_size", "chunk_size"), 32),
    **dict.fromkeys(("mamba_d_state", "ssm_state_size", "state_size"), 32),
    **dict.fromkeys(("mamba_n_groups", "n_groups", "linear_num_key_heads", "linear_num_heads", "o_groups"), 2),
    **dict.fromkeys(("mamba_dt_rank", "time_step_rank"), 16),
    **dict.fromkeys(("mamba_num_heads", "swa_num_attention_heads", "zero_expert_num"), 4),
    "swa_num_key_value_heads": 2,
    "max_source_positions": 50,
}
# The tiny model's weights are plain and its code is Transformers' own.
DROPPED = ("quantization_config", "auto_map", "architectures", "dtype", "_name_or_path", "output_attentions")
# Where LongRoPE changes tables: within the workloads' reach.
LONGROPE_LENGTH = 64


def shrunk(config: Any, defaults: Mapping[str, Any]) -> Any:
    """A model with other modalities gives its text model."""
    if not config.is_encoder_decoder:
        config = config.get_text_config()
    values = stated(config)
    small = _capped(values, defaults) | _widths(values, defaults)
    small |= first_layers(config, values | small)
    small |= _recurrent_heads(values, values | small) | _positions(values, defaults)
    small |= {name: defaults[name] for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    small |= {name: 1 for name in ("cls_token_id", "sep_token_id") if values.get(name)}
    if "decoder_start_token_id" in values:
        small |= {"decoder_start_token_id": 1, "suppress_tokens": None, "begin_suppress_tokens": None}
    if config.model_type == "falcon":  # vLLM knows only its default MLP width.
        small["ffn_hidden_size"] = None
    if per_layer := small.get("num_attention_heads_per_layer"):  # Layers that differed still do.
        ranks = sorted({*per_layer})
        few = small["num_attention_heads"], small.get("num_key_value_heads", 1)
        small["num_attention_heads_per_layer"] = [few[0] + few[1] * ranks.index(each) for each in per_layer]
    for name in config.sub_configs.keys() & values.keys():
        small[name] = values[name] | _capped(values[name], defaults)
    return type(config)(**values | small)


def shrunk_whole(config: Any, defaults: Mapping[str, Any]) -> Any:
    """A model with other modalities keeps its towers, each cut to one thin layer."""
    parts = {name: part for name, part in vars(config).items() if hasattr(part, "get_text_config")}
    text = config.get_text_config()
    if text is config:
        return shrunk(config, defaults)
    width = shrunk(text, defaults).hidden_size
    small = {
        name: shrunk_whole(part, defaults) if part.get_text_config() is text else _tower(part, width, defaults)
        for name, part in parts.items()
    }
    own = {name: value for name, value in config.to_dict().items() if name not in (*DROPPED, "model_type")}
    own |= {name: width for name in (*WIDTHS, *OUT_WIDTHS) if own.get(name) == text.hidden_size}
    own |= {
        name: value for name, value in defaults.items() if name.endswith(("_token_id", "vocab_size")) and own.get(name)
    }
    return type(config)(**own | {name: stated(part) | {"model_type": part.model_type} for name, part in small.items()})


def _tower(config: Any, text_width: int, defaults: Mapping[str, Any]) -> Any:
    values = stated(config)
    small = _capped(values, defaults) | {name: 1 for name in (*DEPTHS, "depth", "encoder_layers") if values.get(name)}
    small |= {name: text_width for name in OUT_WIDTHS if values.get(name)}
    small |= {"deepstack_visual_indexes": [0]} if values.get("deepstack_visual_indexes") else {}
    depth = next(filter(None, map(values.get, DEPTHS)), None)
    small |= {name: each[:1] for name, each in values.items() if isinstance(each, list) and len(each) == depth}
    heads = next((name for name in (*HEADS, "num_heads", "attention_heads") if values.get(name)), None)
    if heads and isinstance(values[heads], int):
        sized = (name for name in (*WIDTHS, "embed_dim") if isinstance(values.get(name), int))
        small |= {name: 2 * (values[name] // values[heads]) for name in sized} | {heads: 2}
        small |= {name: 2 for name in KV_HEADS if values.get(name)}
    # Such a tower calls what it hands over its hidden size.
    small |= {"hidden_size": text_width} if {"embed_dim", "hidden_size"} <= values.keys() else {}
    return type(config)(**values | small)


def parameters(config_class: Any) -> set[str]:
    """A class of vLLM's inherits some as fields, and adds its own in a constructor."""
    fields = dataclasses.fields(config_class) if dataclasses.is_dataclass(config_class) else ()
    named = (each for each in inspect.signature(config_class).parameters.values() if each.kind < each.VAR_POSITIONAL)
    return {field.name for field in fields} | {each.name for each in named}


def stated(config: Any) -> dict[str, Any]:
    """Without what the class works out for itself, which would otherwise keep its full size."""
    known = parameters(type(config))
    aliases = {stored: name for name, stored in config.attribute_map.items() if name in known and stored not in known}
    values = {aliases.get(name, name): value for name, value in config.to_dict().items() if name not in DROPPED}
    values |= {name: stated(getattr(config, name)) for name in config.sub_configs if values.get(name)}
    derived = type(config)(**{name: values[name] for name in known & values.keys()}).to_dict()
    return {
        name: value for name, value in values.items() if name in known or name not in derived or derived[name] != value
    }


def _capped(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    ceilings = CEILINGS | dict.fromkeys(MLP_WIDTHS, defaults["intermediate_size"])
    ceilings |= {name: defaults["vocab_size"] for name in values if "vocab_size" in name}
    return {
        name: [min(each, most) for each in value] if isinstance(value, list) else min(value, most)
        for name, most in ceilings.items()
        if isinstance(value := values.get(name), int | list)
    }


def _widths(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    width, heads, kv_heads = (next(filter(None, map(values.get, names)), 0) for names in (WIDTHS, HEADS, KV_HEADS))
    few_heads = 2 if kv_heads in (0, 1, heads) else defaults["num_attention_heads"]
    new_width = FREE_WIDTH
    # Unless the head size is stated and unusual, some code takes it to be the width over the head count.
    if heads and not values.get("kv_lora_rank") and values.get("head_dim") in (None, min(width // heads, 128)):
        new_width = few_heads * (width // heads)
    changes = dict.fromkeys(WIDTHS, new_width) | dict.fromkeys(HEADS, few_heads)
    changes |= dict.fromkeys(KV_HEADS, min(kv_heads, defaults["num_key_value_heads"]))
    return {name: value for name, value in changes.items() if values.get(name)}


def _recurrent_heads(full: Mapping[str, Any], small: Mapping[str, Any]) -> dict[str, Any]:
    """Recurrent heads keep their size too, so their number follows the width."""
    changes = {}
    if full.get("linear_num_value_heads"):
        per_key_head = full["linear_num_value_heads"] // full["linear_num_key_heads"]
        changes["linear_num_value_heads"] = small["linear_num_key_heads"] * per_key_head
    for count, size, expand in (
        ("mamba_n_heads", "mamba_d_head", "mamba_expand"),
        ("num_heads", "head_dim", "expand"),
    ):
        if all(full.get(name) for name in (count, size, expand)):
            inner = full[expand] * small["hidden_size"]
            if full.get("mamba_d_ssm"):
                changes["mamba_d_ssm"] = inner = 4 * full[size]
            changes[count] = inner // full[size]
    return changes


def _positions(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    rope = values.get("rope_parameters") or {}
    if rope.get("rope_type") == "longrope":
        switch = {"original_max_position_embeddings": LONGROPE_LENGTH}
        return switch | {
            "max_position_embeddings": defaults["max_position_embeddings"],
            "rope_parameters": rope | switch,
        }
    tables = [rope, *(table for table in rope.values() if isinstance(table, dict))]
    # Other scalings are functions of the trained lengths, so those stay.
    if any(table.get("rope_type", "default") != "default" for table in tables):
        return {}
    return {name: defaults["max_position_embeddings"] for name in LENGTHS if name in values}
