"""Finds by experiment the keys of a configuration that change what Transformers computes."""

import copy
import dataclasses
import typing
from dataclasses import replace

import torch
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import RopeParameters

from vllm_conformance.core.tables import leaves, merged
from vllm_conformance.models.child import checkpoints, configs, tasks

# These say how a model is trained, stored or tokenised, which no forward pass reads.
NOT_ARITHMETIC = ("dropout", "pdrop", "layerdrop", "initializer", "_token_id", "loss", "output_", "use_cache", "mask_")
PROMPT = tuple(range(3, 303))
MOVES = 1e-3


def stated(config):
    """Each key, nested ones too, with its value. A key of RoPE that the configuration leaves out is None."""
    own = {field.name for field in dataclasses.fields(config)} - set(vars(PreTrainedConfig))
    values = {name: value for name, value in config.to_dict().items() if name in own}
    rope = values.get("rope_parameters") or {}
    for table in [each for each in rope.values() if isinstance(each, dict)] or [rope] * bool(rope):
        scaled = (*typing.get_type_hints(RopeParameters), "mscale", "mscale_all_dim", "truncate")
        for name in ["partial_rotary_factor"] if table.get("rope_type") == "default" else scaled:
            table.setdefault(name, None)
    return {path: value for path, value in leaves(values) if not any(word in path[-1] for word in NOT_ARITHMETIC)}


def other_values(path, value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, float):
        return [value * 1.5] if value > 1e-3 else [0.05]
    if isinstance(value, int):
        return [value // 2, value + 1]
    if isinstance(value, str):
        return ["relu"] if "act" in path[-1] else []
    return [0.5, 40, False] if value is None else []


def as_table(path, value):
    return {path[0]: as_table(path[1:], value) if path[1:] else value}


def moved(recipe, path, value):
    current = configs.build_config(recipe).to_dict()[path[0]]
    table = merged({path[0]: copy.deepcopy(current)}, as_table(path, value))
    return replace(recipe, config={**recipe.config, **table})


@torch.no_grad()
def logits(recipe):
    config = configs.build_config(recipe)
    config._attn_implementation = config._experts_implementation = "eager"
    model = checkpoints.build(config, 0, recipe=recipe).eval()
    return tasks.task_for(config).reference_logits(model, torch.tensor([PROMPT]), [PROMPT])


def value_that_matters(recipe, path, value, usual):
    """Another value for the key under which the logits are not the usual ones; None if there is none."""
    for other in other_values(path, value):
        try:
            found = logits(moved(recipe, path, other))
        except Exception:  # Transformers does not take that value.
            continue
        if found.isfinite().all() and (found.shape != usual.shape or (found - usual).abs().max() > MOVES):
            return other
    return None


def left_at_default(recipes):
    """Of recipes of one type: each key that matters in one of them and that none moves, with that one and a value."""
    each = {name: stated(configs.build_config(recipe)) for name, recipe in recipes.items()}
    default = stated(type(configs.build_config(next(iter(recipes.values()))))())
    covered = {path for values in each.values() for path, value in values.items() if value != default.get(path)}
    found, tried = {}, set()
    for name, values in each.items():
        # Which keys of RoPE are read depends on its type.
        kind = tuple(value for path, value in values.items() if path[-1] == "rope_type")
        if open_keys := [path for path in values if path not in {*covered, *found} and (kind, path) not in tried]:
            usual = logits(recipes[name])
            for path in open_keys:
                tried.add((kind, path))
                if (other := value_that_matters(recipes[name], path, values[path], usual)) is not None:
                    found[path] = (name, other)
    return found
