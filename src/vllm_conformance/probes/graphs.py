"""Graph capture and replay, on any device whose torch module has a graph class like CUDA's."""

from __future__ import annotations

import inspect
from typing import Any, ClassVar

from vllm_conformance.internals import for_probes
from vllm_conformance.probes import Calls, Compilation, Probe
from vllm_conformance.probes.intercept import Intercepted


class DeviceGraphs(Probe):
    """Signals "whole-graph" for a step that replayed one graph, "graph-pieces" for one that replayed more."""

    name = "graphs"
    replay_methods: ClassVar[tuple[str, ...]] = ("replay",)

    def __init__(self, worker: Any) -> None:
        super().__init__(worker)
        self._device_type = for_probes.device_type()
        self._graph_class: Any = getattr(self.runtime(), f"{self._device_type.upper()}Graph", None)
        if self.applies():
            self._captures = Intercepted(self._graph_class, "capture_begin")

    def runtime(self) -> Any:
        import torch

        return getattr(torch, self._device_type, None)

    def applies(self) -> bool:
        return self._graph_class is not None

    def compilations(self) -> list[Compilation]:
        return [Compilation(self._graph_class.__name__, "a graph was captured")] * self._captures.drain()

    def provoke(self) -> None:
        import torch

        runtime = self.runtime()
        # A capture updates the generator's state in place, which the engine made in inference mode.
        with torch.inference_mode():
            operand = torch.ones(8, device=self._device_type)
            # Kernels load on first use, which a capture may forbid.
            (operand + operand).cpu()
            with runtime.graph(self._graph_class()):
                _captured = operand + operand
        runtime.synchronize()

    def signals(self, calls: Calls) -> dict[str, int]:
        # Read from the profile: vLLM's breakable graphs bound their replay methods before this probe existed.
        methods = [getattr(self._graph_class, name, None) for name in self.replay_methods]
        replays = sum(calls.of(inspect.unwrap(method)) for method in methods if method)
        return {"whole-graph": int(replays == 1), "graph-pieces": replays if replays > 1 else 0}
