"""Tells whether a step entered a model that vLLM compiled."""

from __future__ import annotations

import inspect

from vllm_conformance.internals.for_probes import entrances
from vllm_conformance.probes import Calls


def compiled_model_signal(calls: Calls) -> dict[str, int]:
    return {"compiled-model": sum(calls.of(inspect.unwrap(cls.__call__)) for cls in entrances())}
