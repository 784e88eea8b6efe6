"""XLA compilations on a TPU. Each probe applies to one of the two plugins."""

from __future__ import annotations

import secrets
import sys
import traceback
from collections import Counter
from collections.abc import Sequence
from types import FrameType
from typing import Any

from vllm_conformance.probes import Calls, Compilation, Probe
from vllm_conformance.probes.compiled_model import compiled_model_signal
from vllm_conformance.probes.intercept import Intercepted

# JAX records this for a load from its persistent cache too, so a warm cache hides nothing.
JAX_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"
# What lies between a plugin's call and the compiler.
NOT_CALLERS = ("jax", "jaxlib", "flax", "torchax", "torch", "contextlib", "vllm_conformance")
SHAPES_SHOWN = 6


def _caller(frames: Sequence[FrameType]) -> str:
    for frame in frames:
        if (module := frame.f_globals.get("__name__", "")).partition(".")[0] not in NOT_CALLERS:
            return f"{module}.{frame.f_code.co_name}, line {frame.f_lineno}"
    return ""


def _shapes(frames: Sequence[FrameType]) -> str:
    """JAX's event leaves them out, but the frame that compiles holds them. A model's weights come first, and repeat."""
    arguments = next((frame.f_locals["global_in_avals"] for frame in frames if "global_in_avals" in frame.f_locals), ())
    counts = Counter(f"{each.dtype}{list(each.shape)}" for each in arguments)
    shapes = [shape if count == 1 else f"{count} of {shape}" for shape, count in counts.items()]
    return ", ".join(["..."] * (len(shapes) > SHAPES_SHOWN) + shapes[-SHAPES_SHOWN:])


def _runs_on_jax(worker: Any) -> bool:
    # Both plugins import JAX, so only the worker's class tells them apart.
    return any(cls.__module__.startswith("tpu_inference.") for cls in type(worker).__mro__)


class JaxXla(Probe):
    """Signals "jax-model" for each call of the jitted model."""

    name = "jax"

    def __init__(self, worker: Any) -> None:
        super().__init__(worker)
        self._seen: list[Compilation] = []
        if self.applies():
            import jax.monitoring

            jax.monitoring.register_event_duration_secs_listener(self._on_event)
            # A jitted function is dispatched in C++, out of a profiler's sight.
            self._model_calls = Intercepted(worker.model_runner, "model_fn")

    def applies(self) -> bool:
        return _runs_on_jax(self.worker)

    def _on_event(self, event: str, duration: float, **details: Any) -> None:
        if event == JAX_COMPILE_EVENT:
            function = str(details.get("fun_name", "a jitted function"))
            frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
            cause = f"no program for ({_shapes(frames)}); XLA took {duration:.2f} s"
            self._seen.append(Compilation(function, cause, _caller(frames)))

    def compilations(self) -> list[Compilation]:
        seen, self._seen = self._seen, []
        return seen

    def provoke(self) -> None:
        import jax

        # Each new function object misses JAX's caches.
        jax.jit(lambda operand: operand + 1)(1.0).block_until_ready()

    def signals(self, calls: Calls) -> dict[str, int]:
        import jax

        model_calls = self._model_calls.drain()
        return {"jax-model": 0 if jax.config.jax_disable_jit else model_calls}


class TorchXla(Probe):
    name = "torch-tpu"

    def __init__(self, worker: Any) -> None:
        super().__init__(worker)
        self._reported = self._misses() if self.applies() else 0

    def applies(self) -> bool:
        return not _runs_on_jax(self.worker)

    def _misses(self) -> int:
        import torch

        # Not the number of entries, which eviction lowers, nor of compilations, which a disk cache hides.
        return int(torch.tpu._get_cache_misses())

    def compilations(self) -> list[Compilation]:
        before, self._reported = self._reported, self._misses()
        if self._reported < before:
            raise RuntimeError("torch_tpu's cache was cleared while serving, so compilations went uncounted")
        return [Compilation("XLA program", "missed torch_tpu's cache")] * (self._reported - before)

    def provoke(self) -> None:
        import torch

        # Even an operation outside torch.compile is an XLA program, keyed by its shape.
        operand = torch.ones(3 + secrets.randbelow(1000), 3 + secrets.randbelow(1000)).to("tpu")
        (operand * operand).cpu()

    def signals(self, calls: Calls) -> dict[str, int]:
        return compiled_model_signal(calls)
