"""What the suite adds to each vLLM worker, through `worker_extension_cls`."""

from __future__ import annotations

import cProfile
import os
import pkgutil
import traceback
from collections import Counter
from collections.abc import Sequence
from types import CodeType
from typing import Any

import numpy as np
import torch

from vllm_conformance.core.errors import SuiteError
from vllm_conformance.engine.child import regions, vllm_api
from vllm_conformance.engine.child import toolchain as inductor_startup
from vllm_conformance.engine.child.wrapping_trial import Trial
from vllm_conformance.engine.facts import Compiled, Rank, ServedLayer, WrappingTrial
from vllm_conformance.probes import Calls, Probe, dynamo
from vllm_conformance.process.service import describe

# vLLM imports this module before it loads the model, so these take effect for the boot too.
dynamo.HISTORY.start()
vllm_api.keep_inductor_cache()
inductor_startup.tag_graphs(os.environ.get("VC_GRAPH_TAG", ""))
if os.environ.get("VC_REUSE_GRAPHS") == "1":
    inductor_startup.key_graphs_by_content()


class ConformanceExtension:
    """vLLM mixes this into its worker class. One method keeps clear of the vendor's names."""

    def conformance_call(self, method: str, *args: Any) -> Any:
        if "_conformance_agent" not in vars(self):
            self._conformance_agent = Agent(self)
        try:
            return getattr(self._conformance_agent, method)(*args)
        except Exception as error:
            # Returned, since a raise would reach the driver as the engine's crash.
            traceback.print_exc()
            return SuiteError(f"The suite's probe failed in the worker: {method}\n{describe(error)}")


class Agent:
    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._rank: int = worker.rank
        self._probes: list[Probe] = []
        self._layer_code: set[CodeType] = set()
        self._profile = cProfile.Profile()
        self._trial: Trial | None = None

    def attach(self, probes: Sequence[str], sees_layers: bool) -> Rank:
        built = (pkgutil.resolve_name(name)(self._worker) for name in probes)
        self._probes = [probe for probe in built if probe.applies()]
        cached = vllm_api.compiled_models_saved_and_loaded()
        if not sees_layers:
            return Rank(vllm_api.platform_classes(), None, None, *cached)
        model = self._model()
        self._layer_code = {regions.forward_code(layer) for layer in regions.layers(model).values()}
        sizes: Counter[tuple[str, str]] = Counter()
        for weight in model.parameters():
            sizes[str(weight.dtype).removeprefix("torch."), weight.device.type] += weight.numel()
        return Rank(vllm_api.platform_classes(), *max(sizes, key=sizes.__getitem__), *cached)

    def _model(self) -> Any:
        return self._worker.get_model()

    def reseed(self, seed: int) -> None:
        # vLLM's V1 runner draws from torch's generator, and V2 seeds each request from NumPy's.
        torch.manual_seed(seed)
        np.random.seed(seed)

    def compile_regions(self, warmup_shapes: int) -> None:
        # Gaudi's allowance: five graphs for each shape that is warmed up.
        torch._dynamo.config.cache_size_limit = 1 + 5 * warmup_shapes
        regions.wrap(self._model())

    def compilations(self) -> list[Compiled]:
        return [Compiled(probe.name, self._rank, seen) for probe in self._probes for seen in probe.compilations()]

    def blind_probes(self) -> list[str]:
        """The probes that miss a compilation made for them to see."""
        blind = [] if self._probes else ["(no probe applies)"]
        for probe in self._probes:
            probe.compilations()
            probe.provoke()
            if not probe.compilations():
                blind.append(probe.name)
        self.compilations()
        return blind

    def cache_limit_hits(self) -> list[str]:
        return dynamo.HISTORY.limit_hits

    def provoke_cache_limit(self) -> bool:
        return dynamo.HISTORY.sees_limit()

    def layers(self) -> list[ServedLayer]:
        return [
            ServedLayer(name, regions.structure(layer), dynamo.HISTORY.graphs_of(layer))
            for name, layer in regions.layers(self._model()).items()
        ]

    def start_watching(self) -> None:
        for probe in self._probes:
            probe.signals(Calls({}))
        # cProfile runs no Python of its own, so Dynamo has nothing new to trace.
        self._profile = cProfile.Profile(builtins=False, subcalls=False)
        self._profile.enable()

    def stop_watching(self) -> dict[str, int]:
        self._profile.disable()
        counts = {entry.code: entry.callcount for entry in self._profile.getstats()}
        calls = Calls({code: count for code, count in counts.items() if isinstance(code, CodeType)})
        # Dynamo runs a rewritten copy of a function, so the original's code runs only when uncompiled.
        signals = Counter({"python-layers": sum(calls.counts.get(code, 0) for code in self._layer_code)})
        for probe in self._probes:
            signals.update(probe.signals(calls))
        return dict(+signals)

    def start_trial_pass(self, wrapped: bool) -> None:
        self._trial = self._trial or Trial(self._model())
        self._trial.start_pass(wrapped)

    def end_trial(self) -> WrappingTrial:
        assert self._trial
        return self._trial.result()
