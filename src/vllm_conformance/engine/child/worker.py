"""What the suite adds to each vLLM worker, through `worker_extension_cls`."""

from __future__ import annotations

import cProfile
import os
import pkgutil
import traceback
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from vllm_conformance.core.facts import ArgumentsInForce, Compiled, Rank, ServedLayer, WrappingTrial
from vllm_conformance.core.passing import pass_on
from vllm_conformance.core.places import Thrown
from vllm_conformance.core.tables import leaves
from vllm_conformance.engine import protocol
from vllm_conformance.engine.child import operators, regions
from vllm_conformance.engine.child.attention import samples_of
from vllm_conformance.engine.child.blame import crash_or_own_fault
from vllm_conformance.engine.child.capture import Capture
from vllm_conformance.engine.child.counting import Counting
from vllm_conformance.engine.child.holdings import holdings
from vllm_conformance.engine.child.samples import measured
from vllm_conformance.engine.child.taps import Taps
from vllm_conformance.engine.child.wrapping_trial import Trial
from vllm_conformance.internals import changes, installed, ranks
from vllm_conformance.internals.attention_feed import AttentionFeed
from vllm_conformance.internals.in_force import in_force
from vllm_conformance.probes import Calls, Probe, dynamo
from vllm_conformance.process.service import own_fault
from vllm_conformance.process.wire import Done, Raised, decode, encode

# vLLM imports this module before it loads the model, so the changes hold for the boot too.
dynamo.HISTORY.start()
changes.prepare_worker()
ATTENTION_BACKEND = (("attention_backend",), ("attention_config", "backend"))


class ConformanceExtension:
    """vLLM mixes this into its worker class. One method keeps clear of the vendor's names."""

    def conformance_call(self, message: bytes) -> bytes:
        if "_conformance_agent" not in vars(self):
            self._conformance_agent = Agent(self)
        question = decode(message, protocol.WorkerQuestion)
        try:
            return encode(Done.of(self._conformance_agent.answer(question)))
        except Exception as error:
            # Returned, since a raise would reach the driver as the engine's crash.
            traceback.print_exc()
            if isinstance(question, protocol.TryOperator):
                return encode(Raised.of(crash_or_own_fault(error)))
            return encode(Raised.of(own_fault(f"The suite's probe {type(question).__name__} failed", error)))


@cache
def __getattr__(name: str) -> type:
    """The extension that `changes.extend_workers` has named."""
    if not name.startswith(changes.BESIDE):
        raise AttributeError(name)
    own = name.removeprefix(changes.BESIDE).replace("/", ".")
    return type(name, (ConformanceExtension, *([pass_on(pkgutil.resolve_name, own)] if own else [])), {})


class Agent:
    _capture: Capture
    _feed: AttentionFeed

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._rank = ranks.number_of(worker)
        self._probes: list[Probe] = []
        self._layer_code: set[CodeType] = set()
        self._profile = cProfile.Profile()
        self._trial: Trial | None = None
        self._counting: Counting | None = None
        self._taps = Taps()
        self._facts: Rank | None = None

    def answer(self, question: protocol.WorkerQuestion) -> object:
        match question:
            case protocol.Attach(probes, sees_layers):
                self._facts = self.attach(probes, sees_layers)
                return self._facts
            case protocol.AppliedChanges():
                return changes.applied()
            case protocol.CompareOnRank(arguments):
                return self.compare_arguments(arguments)
            case protocol.Compilations():
                return self.compilations()
            case protocol.BlindProbes():
                return self.blind_probes()
            case protocol.CacheLimitHits():
                return dynamo.HISTORY.limit_hits
            case protocol.ProvokeCacheLimit():
                return dynamo.HISTORY.sees_limit()
            case protocol.Layers():
                return self.layers()
            case protocol.RoundsInputs():
                return ranks.rounds_inputs(self._model())
            case protocol.HoldingsOnRank():
                return os.getpid(), holdings()
            case protocol.GraphBreaks():
                return dynamo.graph_breaks()
            case protocol.EndCensus(phases):
                counting, self._counting = self._counting, None
                return counting and counting.census(phases)
            case protocol.StopWatching():
                return self.stop_watching()
            case protocol.EndTrial():
                return self.end_trial()
            case protocol.EndCapture(folder):
                return self._capture.save(Path(folder, f"rank-{self._rank}.pt"))
            case protocol.TryOperator(name, seed, keep):
                return operators.sampled(self._worker, name, seed, keep)
            case protocol.JudgeAttention(keep):
                self._taps.remove()
                return measured(samples_of(self._feed), self._feed.dtype, keep)
            case protocol.LoseLoads(block_size):
                from vllm_conformance.internals.failing_store import lose_every_other_load

                lose_every_other_load(block_size)
            case protocol.StartCapture():
                self._capture = Capture(self._model())
            case protocol.FeedAttention(requests):
                self._feed = AttentionFeed(self._model(), requests, self._taps.add)
            case protocol.Reseed(seed):
                changes.reseed(seed)
            case protocol.CompileRegions(warmup_shapes):
                changes.compile_regions(lambda: regions.wrap(self._model()), warmup_shapes)
            case protocol.BeginCensus(sees_layers, is_uncompiled):
                device_type = self._facts and self._facts.device_type
                model = self._model() if sees_layers and device_type else None
                self._counting = Counting(model, device_type or None, is_uncompiled)
            case protocol.StartWatching():
                self.start_watching()
            case protocol.StartTrialPass(wrapped):
                self.start_trial_pass(wrapped)
        return None

    def attach(self, probes: Sequence[str], sees_layers: bool) -> Rank:
        unattached = {}
        for name in probes:
            try:
                if (probe := pkgutil.resolve_name(name)(self._worker)).applies():
                    self._probes.append(probe)
            except Exception as error:
                traceback.print_exc()
                unattached[name] = str(Thrown.of(error))
        rank = Rank(
            installed.platform_classes(),
            None,
            None,
            *ranks.compiled_models_saved_and_loaded(),
            runner=_class_name(ranks.runner_of(self._worker)),
            attention_backends=ranks.attention_backends(self._worker),
            threads=torch.get_num_threads(),
            unattached=unattached,
        )
        try:
            return self._with_model(rank) if sees_layers else rank
        except Exception as error:
            traceback.print_exc()
            return replace(rank, model_out_of_reach=str(Thrown.of(error)))

    def _with_model(self, rank: Rank) -> Rank:
        model = self._model()
        # vLLM compiles a vision tower only if it is asked to, so its layers say nothing of the mode.
        layers = regions.layers(ranks.language_model(regions.unwrapped(model)))
        self._layer_code = {regions.forward_code(layer) for layer in layers.values()}
        sizes: Counter[tuple[str, str]] = Counter()
        # A quantised model keeps its dtype in what is not quantised.
        for weight in (each for each in model.parameters() if each.is_floating_point() and each.element_size() > 1):
            sizes[str(weight.dtype).removeprefix("torch."), weight.device.type] += weight.numel()
        dtype, device_type = max(sizes, key=sizes.__getitem__)
        return replace(
            rank,
            dtype=dtype,
            device_type=device_type,
            model_class=_class_name(regions.unwrapped(model)),
            kv_cache_bytes_per_value=ranks.kv_cache_bytes_per_value(self._worker),
            tensor_parallel_size=ranks.tensor_parallel_size(),
            groups=ranks.other_groups(model),
            custom_ops=ranks.custom_ops(self._worker),
            quantized_kernels=ranks.quantized_kernels(model),
            model_files=regions.source_files(model),
            compiled_modules=ranks.compiled_modules(model),
            declines_compile_cache=ranks.declines_compile_cache(model),
        )

    def compare_arguments(self, arguments: dict[str, Any]) -> ArgumentsInForce:
        found = in_force(ranks.config_of(self._worker), arguments)
        # The configuration keeps the attention backend that was asked for, whichever the layers got.
        used = ranks.attention_backends(self._worker)
        for path, asked in leaves(arguments):
            if (
                path in ATTENTION_BACKEND
                and used
                and asked != "auto"
                and not ranks.uses_attention_backend(self._worker, asked)
            ):
                found.overridden[".".join(path)] = ", ".join(used)
        return found

    def _model(self) -> Any:
        return ranks.model_of(self._worker)

    def compilations(self) -> list[Compiled]:
        return [Compiled(probe.name, self._rank, seen) for probe in self._probes for seen in probe.compilations()]

    def blind_probes(self) -> list[str]:
        blind = [] if self._probes else ["(no probe applies)"]
        for probe in self._probes:
            probe.compilations()
            probe.provoke()
            if not probe.compilations():
                blind.append(probe.name)
        self.compilations()
        return blind

    def layers(self) -> list[ServedLayer]:
        return [
            ServedLayer(name, regions.structure(layer), dynamo.HISTORY.graphs_of(layer))
            for name, layer in regions.layers(self._model()).items()
        ]

    def start_watching(self) -> None:
        for probe in self._probes:
            probe.signals(Calls({}))
        if self._counting:
            self._counting.start()
            return
        # cProfile runs no Python of its own, so Dynamo has nothing new to trace.
        self._profile = cProfile.Profile(builtins=False, subcalls=False)
        self._profile.enable()

    def stop_watching(self) -> dict[str, int]:
        if self._counting:
            self._counting.stop(self._signals)
            return {}
        self._profile.disable()
        return self._signals(Calls.among(self._profile.getstats()))

    def _signals(self, calls: Calls) -> dict[str, int]:
        # Dynamo runs a rewritten copy of a function, so the original's code runs only when uncompiled.
        signals = Counter({"python-layers": sum(calls.counts.get(code, 0) for code in self._layer_code)})
        own = self._facts.model_files if self._facts else ()
        signals["graph-breaks"] = sum(n for code, n in dynamo.resumptions(calls).items() if code.co_filename in own)
        for probe in self._probes:
            signals.update(probe.signals(calls))
        return dict(+signals)

    def start_trial_pass(self, wrapped: bool) -> None:
        self._trial = self._trial or Trial(self._model())
        self._trial.start_pass(wrapped)

    def end_trial(self) -> WrappingTrial:
        assert self._trial
        return self._trial.result()


def _class_name(instance: object) -> str:
    return "" if instance is None else f"{type(instance).__module__}.{type(instance).__qualname__}"
