"""Tells whether a step entered a model that vLLM compiled."""

from __future__ import annotations

import inspect
import sys

from vllm_conformance.probes import Calls

# Ahead-of-time and bytecode-hook paths both bypass torch.compile's own wrapper, so the doors are named here.
ENTRANCES = {
    "vllm.compilation.wrapper": "TorchCompileWithNoGuardsWrapper",
    "vllm.compilation.piecewise_backend": "PiecewiseBackend",
    "torch._dynamo.aot_compile": "AOTCompiledFunction",
}


def compiled_model_signal(calls: Calls) -> dict[str, int]:
    # A module that was never imported cannot have run.
    classes = [getattr(sys.modules.get(module), name, None) for module, name in ENTRANCES.items()]
    return {"compiled-model": sum(calls.of(inspect.unwrap(cls.__call__)) for cls in classes if cls)}
