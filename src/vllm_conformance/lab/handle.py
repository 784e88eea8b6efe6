"""The checks' handle on an engine. It boots when first asked something, and again after a crash."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from vllm_conformance.backends import Backend, Mode
from vllm_conformance.backends.declaration import Capability
from vllm_conformance.core.errors import (
    Blocked,
    Crash,
    EngineFailure,
    Nonconformance,
    SuiteError,
    Timeout,
    Unsupported,
    looking_into,
)
from vllm_conformance.core.facts import Compiled, EngineFacts, Sampled, ServedLayer, WrappingTrial
from vllm_conformance.core.pooling import PoolingRequest, PoolingRun
from vllm_conformance.core.secrets import WITHHELD, shown
from vllm_conformance.core.tables import leaves
from vllm_conformance.core.traffic import Adapter, Request, Run
from vllm_conformance.core.unsupported import Reason, not_from_outside, ruled_out
from vllm_conformance.engine import protocol
from vllm_conformance.engine.stepwise import StepwiseDriver
from vllm_conformance.lab.endpoint import EndpointLab
from vllm_conformance.lab.given import require_no_reasoning
from vllm_conformance.lab.history import Sent
from vllm_conformance.lab.lab import Lab
from vllm_conformance.lab.limits import require_capable, require_equipped
from vllm_conformance.lab.refusals import missing_kernel
from vllm_conformance.lab.running import Running
from vllm_conformance.lab.server import Server
from vllm_conformance.lab.spec import SIBLING, EngineSpec
from vllm_conformance.models.checkpoint import Checkpoint
from vllm_conformance.models.recipes import Model
from vllm_conformance.oracle.reference import Reference
from vllm_conformance.planning.features import Feature, Setup
from vllm_conformance.process.wire import Question

Result = TypeVar("Result")
Served = TypeVar("Served", Run, PoolingRun)
# vLLM lets a backend serve these designs without chunked prefill and prefix caching.
OPTIONAL_FOR = {"mla", "recurrent", "encoder-decoder"}
# One step, with no decode, no batch of one and no sampling.
SIMPLEST_PROMPTS = (Request((3, 4, 5, 6, 7), 1), Request((8, 9, 10), 1))
SERVES_NOTHING = "failure on the simplest prompts"
ENDED_BY = "failure in shared work"
NO_MODEL = "Give the worker a get_model() that returns the torch module, or declare that it lacks torch-layers."
NO_PROBE = "It may not fit this version of the plugin. A declaration can name another probe: see docs/vendors.md."


class Engine:
    def __init__(self, lab: Lab, spec: EngineSpec, overrides: Mapping[str, Any] | None = None) -> None:
        self._lab, self._spec, self._overrides = lab, spec, overrides or {}
        self.backend: Backend = spec.backend
        self.mode: Mode = spec.mode
        self.model: Model = spec.model
        self.dtype = spec.dtype
        # What the engine has served through this handle, and so for one case.
        self.runs: list[Run] = []

    @property
    def reference(self) -> Reference:
        return self._lab.reference(self._spec, lambda: self.facts.max_length)

    @property
    def checkpoint(self) -> Checkpoint:
        return self.reference.checkpoint

    @property
    def platform(self) -> str:
        """The class of the platform that vLLM chose when it was imported."""
        return self._lab.stack().platform_classes[0]

    @property
    def model_sources(self) -> list[Path]:
        return [Path(folder) for folder in self._lab.stack().model_sources]

    @property
    def facts(self) -> EngineFacts:
        try:
            facts = self._lab.facts(self._spec, self._setup_arguments)
        except Blocked as failure:
            self._remember(None, failure)
            raise
        self._spec.setup.require_in_effect(facts)
        return facts

    @property
    def traits(self) -> frozenset[str]:
        return self.checkpoint.traits

    @property
    def served_traits(self) -> frozenset[str]:
        """With those that only the booted engine shows."""
        return self.traits | ({"breakable-graphs"} if self.facts.breakable_graphs else set())

    @property
    def warmed_logprobs(self) -> Mapping[str, int]:
        return self._lab.stack().warmed_logprobs

    def takes(self, argument: str) -> bool:
        """Whether the installed vLLM has this engine argument."""
        return argument in self._lab.stack().engine_arguments

    @property
    def chosen(self) -> dict[str, Any]:
        """The arguments of the user, the recipe and the backend's variant."""
        return self._spec.chosen

    @property
    def arguments(self) -> dict[str, Any]:
        """What it would be booted with now."""
        return self._spec.arguments(self.checkpoint, self._setup_arguments(), self._lab.settings.trust_remote_code)

    @property
    def length(self) -> int:
        """The longest sequence to send: the engine's limit, unless that is an endpoint's own and beyond the profile."""
        limit = self.facts.max_length - self.backend.limits.prompt_padding + 1
        # A set-up may ask for more than the cell's length.
        meant: int = max(self._spec.length, self.facts.asked["max_model_len"])
        return limit if "max_model_len" in self.chosen else min(limit, meant)

    @property
    def server(self) -> Server:
        return Server(lambda: self._lab.driving(self._running()), self.chosen | self._spec.server_arguments)

    @property
    def baseline(self) -> Engine:
        """The same model in the backend's eager mode. Asking it for something new stops this engine."""
        self._require_inside()
        assert self.backend.baseline
        return Engine(self._lab, replace(self._spec, mode=self.backend.mode(self.backend.baseline)))

    @property
    def plain(self) -> Engine:
        """The same cell without any feature. Asking it for something new stops this engine."""
        setup = self._spec.setup
        # A drafter is built for the model as this engine serves it.
        same_model = {name: True for name in ("reads_text", "predictable") if getattr(setup, name)}
        return Engine(self._lab, replace(self._spec, setup=Setup.of((), **same_model)))

    def generate(
        self,
        requests: Sequence[Request],
        *,
        draw: int = 0,
        watch: bool = False,
        keep_prefixes: bool = False,
        resets: Sequence[int] = (),
    ) -> Run:
        """Serve the requests. The options are those of `protocol.Generate`."""
        if earlier := self._lab.remembered.get((self._spec.name, SERVES_NOTHING)):
            raise earlier.amended("That was on the simplest prompts, so the engine was not booted again.")
        for name, words in self.facts.refused_fields.items():
            if any(name in request.settings() for request in requests):
                raise ruled_out(Reason.REFUSED, f"{name} under speculation", words, culprits=[name])
        if any(request.structured_outputs for request in requests):
            require_no_reasoning(self.chosen)
        self._require_watchable(watch)
        workload = protocol.Generate(list(requests), draw, watch, keep_prefixes, tuple(resets))
        try:
            run = self._remembered(workload, lambda: self._serve(workload))
        except (Crash, Timeout) as failure:
            if SIBLING not in self._spec.name:  # Such an engine serves one case, so there is no boot to save.
                with looking_into(failure):
                    self.once(SERVES_NOTHING, self._failure_on_simplest_prompts)
            raise
        self._lab.remembered[self._spec.name, SERVES_NOTHING] = None
        self.runs.append(run)
        return run

    def pool(
        self, requests: Sequence[PoolingRequest], *, watch: bool = False, keep_prefixes: bool = False
    ) -> PoolingRun:
        self._require_watchable(watch)
        workload = protocol.Pool(list(requests), watch, keep_prefixes)
        return self._remembered(workload, lambda: self._ask(workload))

    def _require_watchable(self, watch: bool) -> None:
        if watch:
            self.require_probes()
            self.require_model()

    def _serve(self, workload: protocol.Generate) -> Run:
        running = self._running()
        with self._lab.driving(running) as driver:
            run = driver.generate(workload)
        running.time_steps(run)
        return run

    def _failure_on_simplest_prompts(self) -> EngineFailure | None:
        """An engine that can serve nothing would otherwise cost a boot for each of its cases."""
        try:
            self._serve(protocol.Generate(list(SIMPLEST_PROMPTS)))
        except EngineFailure as failure:
            return failure
        self._lab.stop()
        return None

    def once(self, key: Hashable, work: Callable[[], Result]) -> Result:
        """Share work between the cases of this engine, within this run. If it ended the engine, they share that."""
        remembered, name = self._lab.remembered, self._spec.name
        if ended := remembered.get((name, (ENDED_BY, key))):
            raise ended.amended("An earlier case met that on the same requests, so they were not sent again.")
        if (name, key) not in remembered:
            try:
                remembered[name, key] = work()
            except (Crash, Timeout) as failure:
                remembered[name, (ENDED_BY, key)] = failure
                raise
        result: Result = remembered[name, key]
        return result

    def require_enabled(self, feature: Capability) -> None:
        """Chunked prefill and prefix caching are on by default, so only a declared reason may turn one off."""
        require_capable(self._spec, [feature], lambda: self.traits)
        if {"chunked-prefill": self.facts.prefill_chunk, "prefix-caching": self.facts.prefix_caching}[feature]:
            return
        if self.chosen.get(f"enable_{feature.replace('-', '_')}") is False:
            raise ruled_out(Reason.ARGUMENTS, feature)
        if self.checkpoint.bidirectional or self.checkpoint.pooling in ("mean", "cls"):
            raise ruled_out(Reason.MODEL, f"a result that does not need the whole prompt in one step, for {feature}")
        if designs := sorted(self.traits & OPTIONAL_FOR):
            raise ruled_out(Reason.RELEASE, f"{feature} for {designs[0]} models on this backend")
        raise Nonconformance(
            f"The engine turned {feature} off.", f"Backend {self.backend.name} declares no such limit."
        )

    def require_warmup(self) -> None:
        if self.mode.no_warmup:
            raise ruled_out(Reason.DECLARED, f"a warmup in mode {self.mode.name}: {self.mode.no_warmup}")

    def require_model(self) -> None:
        for rank in self.facts.ranks:
            if rank.model_out_of_reach:
                raise SuiteError("The suite cannot reach the worker's model.", rank.model_out_of_reach, NO_MODEL)

    def require_probes(self) -> None:
        for rank in self.facts.ranks:
            for name, cause in rank.unattached.items():
                raise SuiteError(f"The probe {name} could not attach to the worker.", cause, NO_PROBE)

    def untouched(self) -> None:
        """Make sure that the engine has served nothing since its warmup."""
        if self._lab.is_used(self._spec):
            self._lab.stop()

    def restarted(self, **engine_args: Any) -> Engine:
        self._require_inside()
        self._lab.stop()
        again = Engine(self._lab, self._spec, engine_args)
        again.runs = self.runs
        return again

    def with_features(self, features: Iterable[Feature]) -> Engine:
        """The same model and set-up with these features. Asking it for something new stops this engine."""
        own, chosen = self._spec.setup, Setup.of(features)
        setup = replace(own, name=f"{own.name}{SIBLING}{chosen.name}", features=chosen.features)
        return Engine(self._lab, replace(self._spec, setup=setup))

    @contextmanager
    def beside(self, **engine_args: Any) -> Iterator[Engine]:
        """A second engine, while this one stays up."""
        setup = replace(self._spec.setup, name=f"{self._spec.setup.name}{SIBLING}second")
        second = Engine(self._lab, replace(self._spec, setup=setup), engine_args)
        second.runs = self.runs
        with self._lab.keeping_engine():
            yield second

    def lack(self, feature: Feature) -> Unsupported | None:
        """Why the backend's declaration or this machine rules the feature out; None if neither does."""
        try:
            require_capable(self._spec, feature.needs, lambda: self.traits)
            require_equipped(replace(self._spec, setup=Setup.of([feature])), self._lab.stack())
        except Unsupported as lack:
            return lack
        return None

    def sleep_and_wake(self, level: int) -> bool:
        return self._ask(protocol.Sleep(level))

    def reload_weights(self, folder: str) -> None:
        self._ask(protocol.ReloadWeights(folder))

    @contextmanager
    def capturing(self) -> Iterator[list[str]]:
        """Record what each module gets and gives in the block. The list then names a file for each rank."""
        self.require_model()
        files: list[str] = []
        self._ask(protocol.StartCapture())
        yield files
        files += self._ask(protocol.EndCapture(self.reference.new_folder()))

    def try_operator(self, name: str, seed: int) -> list[Sampled]:
        """Build that layer of vLLM's in each worker, and run it at the shapes of real models."""
        self.require_model()
        try:
            return [sample for rank in self._ask(protocol.TryOperator(name, seed)) for sample in rank]
        except Crash as crash:
            raise missing_kernel(crash.thrown) or crash from None

    def try_attention(self, requests: Sequence[Request]) -> list[Sampled]:
        """Serve the requests with seeded queries, keys and values in place of the model's own."""
        self.require_model()
        self._ask(protocol.FeedAttention([(each.prompt[0], len(each.prompt), each.max_tokens) for each in requests]))
        self.generate(requests)
        return [sample for rank in self._ask(protocol.JudgeAttention()) for sample in rank]

    def stop(self) -> None:
        """For a check that has changed the engine for good. The next question boots it again."""
        self._lab.stop()

    def arguments_in_force(self) -> tuple[set[str], dict[str, str], set[str]]:
        """By dotted name: the arguments that were kept, what became of the others, and those that no process shows."""
        binding = shown("", self._spec.binding_arguments(self.facts.asked, self.facts))
        asked = {".".join(path): value for path, value in leaves(binding) if value != WITHHELD}
        found = self._ask(protocol.CompareArguments(binding))
        overridden = {
            name: f"{name} was given as {asked[name]}, and the engine runs with {value}."
            for each in found
            for name, value in each.overridden.items()
            if name in asked
        }
        kept = {name for each in found for name in each.kept} - overridden.keys()
        return kept, overridden, asked.keys() - kept - overridden.keys()

    def compilations(self) -> list[Compiled]:
        """What has compiled on any rank since warmup, or since the last call."""
        self.require_probes()
        return [compiled for rank in self._ask(protocol.Compilations()) for compiled in rank]

    def blind_probes(self) -> list[str]:
        return [name for rank in self._ask(protocol.BlindProbes()) for name in rank]

    def cache_limit_hits(self) -> list[str]:
        return [hit for rank in self._ask(protocol.CacheLimitHits()) for hit in rank]

    def sees_cache_limit(self) -> bool:
        return all(self._ask(protocol.ProvokeCacheLimit()))

    def layers(self) -> list[ServedLayer]:
        self.require_model()
        return self._ask(protocol.Layers())[0]

    def try_wrapping(self, request: Request) -> WrappingTrial:
        self.require_model()
        try:
            return self._ask(protocol.TryWrapping(request))
        finally:
            self._lab.stop()  # Its layers stay wrapped.

    def remove_adapter(self, adapter: Adapter) -> None:
        with self._lab.driving(self._running()) as driver:
            driver.remove_adapter(adapter.id)

    def _ask(self, question: Question[Result]) -> Result:
        """Look inside the engine, which only the stepwise driver can."""
        self._require_inside()
        with self._lab.driving(self._running()) as driver:
            assert isinstance(driver, StepwiseDriver)
            return driver.ask(question)

    def _require_inside(self) -> None:
        if self._spec.setup.served or isinstance(self._lab, EndpointLab):
            raise not_from_outside()

    def _running(self) -> Running:
        _ = self.facts  # Asking for them proves that the features took effect.
        return self._lab.running(self._spec, self._setup_arguments)

    def _remembered(self, workload: protocol.Generate | protocol.Pool, serve: Callable[[], Served]) -> Served:
        try:
            served = serve()
        except (Crash, Timeout) as failure:
            self._remember(workload, failure)
            raise
        self._remember(workload, served)
        return served

    def _remember(
        self, workload: protocol.Generate | protocol.Pool | None, outcome: Run | PoolingRun | EngineFailure
    ) -> None:
        if self._lab.history is not None:
            self._lab.history.append(Sent(self._spec, self._overrides, self._lab.boots, workload, outcome))

    def _setup_arguments(self) -> Mapping[str, Any]:
        return {**self._spec.setup.arguments(self.plain), **self._overrides}
