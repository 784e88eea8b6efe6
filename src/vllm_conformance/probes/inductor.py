"""Watches Inductor, which vLLM can also call without Dynamo."""

from __future__ import annotations

from typing import Any

import torch
from torch._inductor import compile_fx
from torch._inductor.output_code import CompiledFxGraph

from vllm_conformance.internals import for_probes
from vllm_conformance.probes import Calls, Compilation, Probe
from vllm_conformance.probes.dynamo import fresh_function
from vllm_conformance.probes.intercept import pass_on


class Inductor(Probe):
    name = "inductor"

    def __init__(self, worker: Any) -> None:
        super().__init__(worker)
        self._seen: list[Compilation] = []
        # Every graph passes here, whether it is then built or found in a disk cache.
        compile_graph = compile_fx.compile_fx

        def recording(graph: Any, *args: Any, **kwargs: Any) -> Any:
            operators = [node.name for node in graph.graph.nodes if node.op.startswith("call")]
            compilation = Compilation(f"a graph of {len(operators)} operators ({', '.join(operators[:4])})")
            if compilation not in self._seen[-1:]:  # It calls itself to apply options.
                self._seen.append(compilation)
            return pass_on(compile_graph, graph, *args, **kwargs)

        compile_fx.compile_fx = recording

    def compilations(self) -> list[Compilation]:
        seen, self._seen = self._seen, []
        return seen

    def provoke(self) -> None:
        with torch._dynamo.config.patch(disable=False), torch.compiler.set_stance("default"):
            torch.compile(fresh_function())(torch.ones(2, device=for_probes.device_of(self.worker)))

    def signals(self, calls: Calls) -> dict[str, int]:
        return {"inductor": calls.of(CompiledFxGraph.__call__)}
