"""Carries requests to one engine, which boots when first asked something and again after a crash."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from vllm_conformance.backends import Backend, Mode
from vllm_conformance.backends.declaration import Capability
from vllm_conformance.core.census import Census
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
from vllm_conformance.core.facts import CompilerChoices, EngineFacts
from vllm_conformance.core.pooling import PoolingRequest, PoolingRun
from vllm_conformance.core.traffic import Request, Run
from vllm_conformance.core.unsupported import Reason, not_from_outside, ruled_out
from vllm_conformance.engine import protocol
from vllm_conformance.engine.stepwise import StepwiseDriver
from vllm_conformance.handles.server import Server
from vllm_conformance.models.checkpoint import Checkpoint
from vllm_conformance.models.recipes import Model
from vllm_conformance.oracle.reference import Reference
from vllm_conformance.planning.features import Feature, Setup
from vllm_conformance.pool.endpoint import EndpointPool
from vllm_conformance.pool.history import Sent
from vllm_conformance.pool.pool import EnginePool
from vllm_conformance.pool.running import Running
from vllm_conformance.process.wire import Question
from vllm_conformance.specs.given import require_no_reasoning
from vllm_conformance.specs.limits import require_capable, require_equipped
from vllm_conformance.specs.spec import SIBLING, EngineSpec

Result = TypeVar("Result")
Served = TypeVar("Served", Run, PoolingRun)
# vLLM lets a backend serve these designs without chunked prefill and prefix caching.
OPTIONAL_FOR = {"mla", "recurrent", "encoder-decoder"}
# One step, with no decode, no batch of one and no sampling.
SIMPLEST_PROMPTS = (Request((3, 4, 5, 6, 7), 1), Request((8, 9, 10), 1))
SERVES_NOTHING = "failure on the simplest prompts"
ENDED_BY = "failure in shared work"
NO_MODEL = "Give the worker a get_model() that returns the torch module, or declare that it lacks torch-layers."
NO_PROBE = "It may not fit this version of the plugin. A declaration can name another probe: see docs/extending.md."


class Handle:
    def __init__(
        self,
        engines: EnginePool,
        spec: EngineSpec,
        overrides: Mapping[str, Any] | None = None,
        runs: list[Run] | None = None,
    ) -> None:
        self.engines, self.spec, self._overrides = engines, spec, overrides or {}
        self.backend: Backend = spec.backend
        self.mode: Mode = spec.mode
        self.model: Model = spec.model
        self.dtype = spec.dtype
        # What the engine has served through this handle, and so for one case.
        self.runs = [] if runs is None else runs

    @property
    def reference(self) -> Reference:
        return self.engines.reference(self.spec, lambda: self.facts.max_length, self._rounds_inputs)

    def _rounds_inputs(self) -> bool:
        if not (self.backend.may_round_inputs and "quantized" in self.model.kinds):
            return False
        # A server cannot be asked.
        return self._is_outside or self.once("rounds inputs", lambda: any(self.ask(protocol.RoundsInputs())))

    @property
    def _is_outside(self) -> bool:
        return self.spec.setup.served or isinstance(self.engines, EndpointPool)

    @property
    def checkpoint(self) -> Checkpoint:
        return self.reference.checkpoint

    @property
    def facts(self) -> EngineFacts:
        try:
            facts = self.engines.facts(self.spec, self._setup_arguments)
        except Blocked as failure:
            self._remember(None, failure)
            raise
        self.spec.setup.require_in_effect(facts)
        return facts

    @property
    def served_traits(self) -> frozenset[str]:
        """With those that only the booted engine shows."""
        return self.checkpoint.traits | ({"breakable-graphs"} if self.facts.breakable_graphs else set())

    @property
    def warmed_logprobs(self) -> Mapping[str, int]:
        return self.engines.stack().warmed_logprobs

    @property
    def compiler_choices(self) -> CompilerChoices:
        return self.engines.stack().compiler_choices

    def takes(self, argument: str) -> bool:
        """Whether the installed vLLM has this engine argument."""
        return argument in self.engines.stack().engine_arguments

    @property
    def chosen(self) -> dict[str, Any]:
        """The arguments of the user, the recipe and the backend's variant."""
        return self.spec.chosen

    @property
    def arguments(self) -> dict[str, Any]:
        """What it would be booted with now."""
        return self.spec.arguments(self.checkpoint, self._setup_arguments(), self.engines.settings.trust_remote_code)

    @property
    def length(self) -> int:
        """The longest sequence to send: the engine's limit, unless that is an endpoint's own and beyond the profile."""
        limit = self.facts.max_length - self.backend.limits.prompt_padding + 1
        # A set-up may ask for more than the cell's length.
        meant: int = max(self.spec.length, self.facts.asked["max_model_len"])
        return limit if "max_model_len" in self.chosen else min(limit, meant)

    @property
    def server(self) -> Server:
        return Server(lambda: self.engines.driving(self._running()), self.chosen | self.spec.server_arguments)

    @property
    def plain(self) -> Handle:
        """The same cell without any feature. Asking it for something new stops this engine."""
        setup = self.spec.setup
        # A drafter is built for the model as this engine serves it.
        same_model = {name: True for name in ("reads_text", "predictable") if getattr(setup, name)}
        return Handle(self.engines, replace(self.spec, setup=Setup.of((), **same_model)))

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
        if earlier := self.engines.remembered.get((self.spec.name, SERVES_NOTHING)):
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
            if SIBLING not in self.spec.name:  # Such an engine serves one case, so there is no boot to save.
                with looking_into(failure):
                    self.once(SERVES_NOTHING, self._failure_on_simplest_prompts)
            raise
        self.engines.remembered[self.spec.name, SERVES_NOTHING] = None
        self.runs.append(run)
        return run

    def pool(
        self,
        requests: Sequence[PoolingRequest],
        *,
        watch: bool = False,
        keep_prefixes: bool = False,
        resets: Sequence[int] = (),
    ) -> PoolingRun:
        self._require_watchable(watch)
        workload = protocol.Pool(list(requests), watch, keep_prefixes, tuple(resets))
        return self._remembered(workload, lambda: self.ask(workload))

    def _require_watchable(self, watch: bool) -> None:
        if watch:
            self.require_probes()
            self.require_model()

    def _serve(self, workload: protocol.Generate) -> Run:
        running = self._running()
        with self.engines.driving(running) as driver:
            run = driver.generate(workload)
        running.time_steps(run)
        return run

    def _failure_on_simplest_prompts(self) -> EngineFailure | None:
        """An engine that can serve nothing would otherwise cost a boot for each of its cases."""
        try:
            self._serve(protocol.Generate(list(SIMPLEST_PROMPTS)))
        except EngineFailure as failure:
            return failure
        self.engines.stop()
        return None

    def once(self, key: Hashable, work: Callable[[], Result]) -> Result:
        """Share work between the cases of this engine, within this run. If it ended the engine, they share that."""
        remembered, name = self.engines.remembered, self.spec.name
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
        require_capable(self.spec, [feature], lambda: self.checkpoint.traits)
        if {"chunked-prefill": self.facts.prefill_chunk, "prefix-caching": self.facts.prefix_caching}[feature]:
            return
        if self.chosen.get(f"enable_{feature.replace('-', '_')}") is False:
            raise ruled_out(Reason.ARGUMENTS, feature)
        if self.checkpoint.bidirectional or self.checkpoint.pooling in ("mean", "cls"):
            raise ruled_out(Reason.MODEL, f"a result that does not need the whole prompt in one step, for {feature}")
        if designs := sorted(self.checkpoint.traits & OPTIONAL_FOR):
            raise ruled_out(Reason.RELEASE, f"{feature} for {designs[0]} models on this backend")
        raise Nonconformance(
            f"The engine turned {feature} off.", f"Backend {self.backend.name} declares no such limit."
        )

    def require_model(self) -> None:
        for rank in self.facts.ranks:
            if rank.model_out_of_reach:
                raise SuiteError("The suite cannot reach the worker's model.", rank.model_out_of_reach, NO_MODEL)

    def require_probes(self) -> None:
        for rank in self.facts.ranks:
            for name, cause in rank.unattached.items():
                raise SuiteError(f"The probe {name} could not attach to the worker.", cause, NO_PROBE)

    def with_features(self, features: Iterable[Feature]) -> Handle:
        """The same model and set-up with these features. Asking it for something new stops this engine."""
        own, chosen = self.spec.setup, Setup.of(features)
        setup = replace(own, name=f"{own.name}{SIBLING}{chosen.name}", features=chosen.features)
        return Handle(self.engines, replace(self.spec, setup=setup))

    def lack(self, feature: Feature) -> Unsupported | None:
        """Why the backend's declaration or this machine rules the feature out; None if neither does."""
        try:
            require_capable(self.spec, feature.needs, lambda: self.checkpoint.traits)
            require_equipped(replace(self.spec, setup=Setup.of([feature])), self.engines.stack())
        except Unsupported as lack:
            return lack
        return None

    def ask(self, question: Question[Result]) -> Result:
        """Look inside the engine, which only the stepwise driver can."""
        self.require_inside()
        with self.engines.driving(self._running()) as driver:
            assert isinstance(driver, StepwiseDriver)
            return driver.ask(question)

    def census(self) -> Census:
        self.require_inside()
        return self.engines.census(self._running())

    def require_inside(self) -> None:
        if self._is_outside:
            raise not_from_outside()

    def _running(self) -> Running:
        _ = self.facts  # Asking for them proves that the features took effect.
        return self.engines.running(self.spec, self._setup_arguments)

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
        if self.engines.history:
            self.engines.history.sent.append(Sent(self.spec, self._overrides, self.engines.boots, workload, outcome))

    def _setup_arguments(self) -> Mapping[str, Any]:
        return {**self.spec.setup.arguments(self.plain), **self._overrides}
