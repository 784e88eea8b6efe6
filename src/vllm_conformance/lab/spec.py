"""What tells one engine from another, and the arguments that boot it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vllm_conformance.backends import Backend, Mode
from vllm_conformance.core.traffic import LOGPROBS, Request
from vllm_conformance.engine.driver import Driver
from vllm_conformance.engine.stepwise import StepwiseDriver
from vllm_conformance.models.checkpoint import Checkpoint
from vllm_conformance.models.recipes import Model
from vllm_conformance.planning.features import PLAIN, Setup

MAX_LENGTH = 640
MAX_SEQUENCES = 72
PREFILL_CHUNK = 192
TINY_KV_CACHE_BYTES = 2**27
REAL_KV_CACHE_BYTES = 2**31


@dataclass(frozen=True, eq=False)
class EngineSpec:
    backend: Backend
    model: Model
    mode: Mode
    dtype: str
    setup: Setup = PLAIN
    driver: type[Driver] = StepwiseDriver

    @property
    def cell(self) -> str:
        return f"{self.backend.name}/{self.model.name}/{self.mode.name}/{self.dtype}"

    @property
    def name(self) -> str:
        return self.cell if self.setup == PLAIN else f"{self.cell}+{self.setup.name}"

    @property
    def log_name(self) -> str:
        return f"logs/{self.name.replace('/', '_')}.log"

    @property
    def booted_mode(self) -> Mode:
        baseline = self.backend.baseline
        return self.backend.mode(baseline) if self.setup.uncompiled and baseline else self.mode

    def arguments(self, checkpoint: Checkpoint, of_setup: Mapping[str, Any], trust_remote_code: bool) -> dict[str, Any]:
        arguments = {
            # Some plugins choose their implementation by the hub id.
            "model": checkpoint.path if self.model.recipe else self.model.selector,
            "dtype": self.dtype,
            "seed": 0,
            "max_model_len": min(MAX_LENGTH, checkpoint.max_length or MAX_LENGTH),
            "max_num_seqs": MAX_SEQUENCES,
            "max_num_batched_tokens": PREFILL_CHUNK,
            "enable_chunked_prefill": True,
            "max_logprobs": min(LOGPROBS, self.backend.limits.max_logprobs),
            "block_size": self.backend.limits.block_size,
            "kv_cache_memory_bytes": TINY_KV_CACHE_BYTES if self.model.recipe else REAL_KV_CACHE_BYTES,
            "disable_log_stats": False,
            "trust_remote_code": trust_remote_code,
        }
        of_model = self.model.recipe.engine if self.model.recipe else {}
        for overlay in (self.backend.engine_args, self.booted_mode.engine_args, of_model, of_setup):
            arguments = _merged(arguments, overlay)
        return arguments

    def regional_warmup(self) -> list[list[Request]]:
        """Dynamo specialises on size 1 and on nothing else: so one token a step, and several."""
        if self.booted_mode.regional != "suite":
            return []
        return [[Request((3, 4, 5, 6, 7), 3), Request((8, 9), 3)], [Request((3,), 3)]]


def _merged(base: Mapping[str, Any], overlay: Mapping[str, Any]) -> dict[str, Any]:
    """Nested tables merge, and None removes an argument."""
    merged = dict(base)
    for key, value in overlay.items():
        merged[key] = _merged(merged.get(key) or {}, value) if isinstance(value, Mapping) else value
    return {key: value for key, value in merged.items() if value is not None}
