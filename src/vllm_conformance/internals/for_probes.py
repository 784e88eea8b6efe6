"""What the probes ask of vLLM. Nothing here imports it until it is called."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm.v1.worker.worker_base import WorkerBase

# Ahead-of-time and bytecode-hook paths both bypass torch.compile's own wrapper, so the doors are named here.
ENTRANCES = (
    "vllm.compilation.wrapper.TorchCompileWithNoGuardsWrapper",
    "vllm.compilation.piecewise_backend.PiecewiseBackend",
    "torch._dynamo.aot_compile.AOTCompiledFunction",
)


def entrances() -> list[Any]:
    """The classes through which a step enters a compiled model. A module that was never imported cannot have run."""
    places = (name.rsplit(".", 1) for name in ENTRANCES)
    return [cls for module, name in places if (cls := getattr(sys.modules.get(module), name, None))]


def device_type() -> str:
    from vllm.platforms import current_platform

    return str(current_platform.device_type)


def device_of(worker: WorkerBase) -> Any:
    return worker.device


def warms_triton_up(worker: WorkerBase) -> bool:
    """vLLM warms no kernel up under enforce_eager, which it may set by itself."""
    from vllm.triton_utils import HAS_TRITON

    return bool(HAS_TRITON) and not worker.vllm_config.model_config.enforce_eager
