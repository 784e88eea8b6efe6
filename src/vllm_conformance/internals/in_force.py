"""Looks up, in a booted engine's configuration, what became of the arguments that it was given."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any

from vllm_conformance.core.facts import ArgumentsInForce
from vllm_conformance.core.tables import Table, leaves

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# Arguments that the configuration holds under another name. The rest keep their own, in one of its parts.
HELD_AS = {
    "attention_backend": "attention_config.backend",
    "hf_overrides": "model_config.hf_config",
    "kv_cache_dtype": "cache_config.cache_dtype",
    "lora_target_modules": "lora_config.target_modules",
    "mamba_backend": "mamba_config.backend",
    "scheduling_policy": "scheduler_config.policy",
    "spec_method": "speculative_config.method",
    "spec_tokens": "speculative_config.num_speculative_tokens",
}
# vLLM may pick a kind of what was asked for, such as fp8_e4m3 for fp8, or ngram_gpu for ngram.
REFINABLE = ("kv_cache_dtype", "quantization", "spec_method", "speculative_config.method")
# vLLM adds its own entries to these lists, or resolves the user's into them.
EXTENDED = ("custom_ops", "splitting_ops", "compile_sizes")
LEFT_TO_VLLM = ("auto", -1)
_HIDDEN = object()


def in_force(config: VllmConfig | None, arguments: Table) -> ArgumentsInForce:
    kept, overridden = [], {}
    for path, asked in leaves(arguments) if config else ():
        name, found = ".".join(path), _looked_up(config, path)
        if found is _HIDDEN:
            continue
        if asked in LEFT_TO_VLLM or _agree(name, asked, found):
            kept.append(name)
        else:
            overridden[name] = found.name if isinstance(found, Enum) else str(found)
    return ArgumentsInForce(tuple(kept), overridden)


def _looked_up(config: VllmConfig, path: Sequence[str]) -> Any:
    name, *nested = path
    if name == "enable_lora":
        return config.lora_config is not None
    # A drafter's configuration has fields of the same names as the model's.
    parts = (
        part for each, part in vars(config).items() if dataclasses.is_dataclass(part) and each != "speculative_config"
    )
    holders = (part for part in (config, *parts) if name in HELD_AS or name in vars(part))
    found: Any = next(holders, _HIDDEN)
    for step in (*HELD_AS.get(name, name).split("."), *nested):
        if found is None or found is _HIDDEN:
            break
        found = found.get(step) if isinstance(found, Mapping) else getattr(found, step, _HIDDEN)
    # Such an argument was shorthand for a whole configuration, as a number is for compilation_config.
    return _HIDDEN if dataclasses.is_dataclass(found) else found


def _agree(name: str, asked: Any, found: Any) -> bool:
    if isinstance(found, list | tuple | set):
        ours, theirs = {*map(str, asked if isinstance(asked, list) else [asked])}, {*map(str, found)}
        return ours <= theirs if name.endswith(EXTENDED) else ours == theirs
    spellings = (found.name, found.value) if isinstance(found, Enum) else (found,)
    if not isinstance(asked, str):
        return asked in spellings
    texts = {str(each).lower().removeprefix("torch.") for each in spellings}
    if name in REFINABLE:
        return any(asked.lower() in text or text in asked.lower() for text in texts)
    return asked.lower() in texts
