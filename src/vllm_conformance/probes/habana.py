"""Gaudi: Synapse's graph compiler, vllm-gaudi's buckets, and HPU graphs."""

from __future__ import annotations

import inspect
import secrets
from types import SimpleNamespace
from typing import Any

from vllm_conformance.probes import Calls, Compilation, Probe
from vllm_conformance.probes.graphs import DeviceGraphs


class Recipes(Probe):
    """Synapse compiles a recipe for each shape, even where Dynamo reuses a graph.

    Signals "hpu-lazy" for each forward pass on the lazy bridge.
    """

    name = "synapse"

    def __init__(self, worker: Any) -> None:
        import habana_frameworks.torch as htorch
        from habana_frameworks.torch.hpu.metrics import metric_global

        super().__init__(worker)
        self._hpu = htorch.hpu
        self._lazy = bool(htorch.utils.internal.is_lazy())
        self._metric = metric_global("graph_compilation")
        self._reported = self._total()

    def _total(self) -> int:
        # Recipes compile on a thread of their own.
        self._hpu.synchronize()
        return int(dict(self._metric.stats())["TotalNumber"])

    def compilations(self) -> list[Compilation]:
        before, self._reported = self._reported, self._total()
        return [Compilation("Synapse recipe", "graph_compilation metric")] * (self._reported - before)

    def provoke(self) -> None:
        import torch

        def canary(operand: Any) -> Any:
            return (operand * operand).sum(dim=0)

        # A shape that no recipe cache on disk is likely to hold.
        operand = torch.ones(3 + secrets.randbelow(1000), 3 + secrets.randbelow(1000)).to("hpu")
        run = canary if self._lazy else torch.compile(canary, backend="hpu_backend", dynamic=False)
        run(operand).cpu()

    def signals(self, calls: Calls) -> dict[str, int]:
        forwards = calls.of(inspect.unwrap(self.worker.model_runner._execute_model_generic))
        return {"hpu-lazy": forwards if self._lazy else 0}


class Buckets(Probe):
    """Names the shapes that warmup missed, which Synapse's count cannot."""

    name = "buckets"

    def __init__(self, worker: Any) -> None:
        super().__init__(worker)
        self._reported = set(worker.model_runner.seen_configs)

    def compilations(self) -> list[Compilation]:
        missed = self.worker.model_runner.seen_configs - self._reported
        self._reported |= missed
        return [
            Compilation(f"{phase} bucket", f"batch {batch}, query {query}, blocks {blocks} was not warmed up")
            for phase, batch, query, blocks in sorted(missed)
        ]

    def provoke(self) -> None:
        runner = self.worker.model_runner
        # No real bucket has a batch of 0, so this hides no later miss.
        runner._check_config(0, 0, len(runner.seen_configs), SimpleNamespace(is_prompt=True), False)


class HpuGraphs(DeviceGraphs):
    replay_methods = ("replay", "replayV2", "replayV3")

    def runtime(self) -> Any:
        import habana_frameworks.torch as htorch

        return htorch.hpu
