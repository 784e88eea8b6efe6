"""Cuts a configuration down to the first few layers that show its whole pattern."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

FEWEST_LAYERS = 3
# A kind of layer that first appears deeper than this is left out.
MOST_LAYERS = 10
DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers")
# These name some layers by index. Any other list as long as the model has an entry for each layer.
LAYER_INDICES = ("mlp_only_layers", "moe_layers", "full_attn_idxs", "local_layer_ids", "attn_layer_indices")
LEADING_DENSE = ("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
PERIODS = ("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval", "expert_layer_period")
NOT_PER_LAYER = ("architectures", "eos_token_id", "time_step_limit", "mlp_multipliers", "ssm_multipliers")


def first_layers(config: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """The changes to `values`. A prefix agrees with any rule that works from a layer's index."""
    depth = next(filter(None, map(values.get, DEPTHS)), None) or config.num_hidden_layers
    per_layer = {
        name: value
        for name, value in values.items()
        if isinstance(value, list) and len(value) == depth and name not in LAYER_INDICES + NOT_PER_LAYER
    }
    indices = {name: values[name] for name in LAYER_INDICES if values.get(name)}
    layers = range(min(depth, MOST_LAYERS))
    patterns: list[Sequence[Any]] = [*per_layer.values(), getattr(config, "layers_block_type", None) or [0]]
    patterns += [[layer in named for layer in layers] for named in indices.values()]
    patterns += [[layer < values[name] for layer in layers] for name in LEADING_DENSE if values.get(name)]
    patterns += [range(values[name]) for name in PERIODS if values.get(name)]
    count = _enough_layers([_cycled(pattern, MOST_LAYERS) for pattern in patterns])

    changes: dict[str, Any] = {}
    if values.get("num_kv_shared_layers"):
        # Each kind needs a layer that owns its keys and values, and a later one that borrows them.
        period = values["layer_types"].index("full_attention") + 1
        count = period * max(2, -(-count // period))
        changes["num_kv_shared_layers"] = period
    if "moe_layer_end_index" in values:
        changes["moe_layer_end_index"] = count - 1
    changes |= {name: count for name in (*DEPTHS, "encoder_layers") if name in values}
    changes |= {name: _cycled(value, count) for name, value in per_layer.items()}
    changes |= {name: [layer for layer in named if layer < count] for name, named in indices.items()}
    if overrides := values.get("per_layer_config"):
        changes["per_layer_config"] = {layer: own for layer, own in overrides.items() if int(layer) < count}
    return changes


def _cycled(pattern: Sequence[Any], count: int) -> list[Any]:
    return [pattern[layer % len(pattern)] for layer in range(count)]


def _enough_layers(patterns: Sequence[list[Any]]) -> int:
    """Every kind appears, and one appears twice after the first layer, as `recompile.depth` needs."""
    kinds = [repr(kind) for kind in zip(*patterns, strict=True)]
    shown = 1 + max(pattern.index(kind) for pattern in patterns for kind in pattern)
    counts = range(max(FEWEST_LAYERS, shown), MOST_LAYERS)
    return next((count for count in counts if len(set(kinds[1:count])) < count - 1), MOST_LAYERS)
