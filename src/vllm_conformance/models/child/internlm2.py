"""InternLM2 is a Llama whose weights have other names and one fused projection, so it needs no code of its own."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch

MODEL_TYPE, ARCHITECTURE = "internlm2", "InternLM2ForCausalLM"
LLAMAS_NAMES = {
    "tok_embeddings": "embed_tokens",
    "attention.wo": "self_attn.o_proj",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w3": "mlp.up_proj",
    "feed_forward.w2": "mlp.down_proj",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "output": "lm_head",
}
FUSED = "attention.wqkv"
APART = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")


def from_llama(tensors: Mapping[str, Any], config: Any) -> dict[str, Any]:
    """The fused rows go by KV head: its queries, its key, its value."""
    stored = _renamed(tensors, {theirs: ours for ours, theirs in LLAMAS_NAMES.items()})
    for name in [name for name in stored if APART[0] in name]:
        parts = [stored.pop(name.replace(APART[0], part)) for part in APART]
        grouped = [part.unflatten(0, (config.num_key_value_heads, -1)) for part in parts]
        stored[name.replace(APART[0], FUSED)] = torch.cat(grouped, dim=1).flatten(0, 1)
    return stored


def to_llama(stored: Mapping[str, Any], config: Any) -> dict[str, Any]:
    tensors = _renamed(stored, LLAMAS_NAMES)
    sizes = [config.num_attention_heads // config.num_key_value_heads * config.head_dim, *[config.head_dim] * 2]
    for name in [name for name in tensors if FUSED in name]:
        parts = tensors.pop(name).unflatten(0, (config.num_key_value_heads, -1)).split(sizes, dim=1)
        tensors |= {name.replace(FUSED, own): part.flatten(0, 1) for own, part in zip(APART, parts, strict=True)}
    return tensors


def _renamed(tensors: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    pattern = re.compile(rf"\b({'|'.join(map(re.escape, names))})\b")
    return {pattern.sub(lambda found: names[found[0]], name): tensor for name, tensor in tensors.items()}
