"""Serves the busy workload with several features at once, and takes a failure apart."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from vllm_conformance.core import evidence
from vllm_conformance.core.errors import Blocked, EngineFailure, Nonconformance, Outcome, Refused, Unsupported
from vllm_conformance.core.meetings import COMPILE_PROBES, KINDS, MODE_PROOF, SHARED, headline, spelt
from vllm_conformance.core.subsets import apart, smallest
from vllm_conformance.lab.handle import Engine
from vllm_conformance.oracle.assertions import assert_each_distributed_right, assert_served_right
from vllm_conformance.oracle.proofs import assert_mode_ran, assert_nothing_compiled
from vllm_conformance.planning.combinations import COMBINED, DEPENDS_ON
from vllm_conformance.planning.features import Feature, Setup
from vllm_conformance.results.known.triggers import Triggers
from vllm_conformance.results.text import first_line
from vllm_conformance.workloads.builder import Workloads
from vllm_conformance.workloads.exploration import explore
from vllm_conformance.workloads.filling import serve_together
from vllm_conformance.workloads.rush import Rush

# A drafter's layers, and the steps of a pipeline, cannot be told from those that a mode's proof is about.
UNWATCHABLE = {"draft", "eagle", "pp2"}


@dataclass(frozen=True)
class Combination:
    engine: Engine
    workloads: Workloads
    known: Triggers
    # How many drawn schedules each engine serves as well.
    schedules: int = 0
    # Failures whose culprits are all known. They are not taken apart, and they wait until the rest has been served.
    _excused: list[Outcome] = field(default_factory=list)

    def assert_right(self, features: Sequence[Feature]) -> None:
        """What is refused, or known to fail, is kept apart, so that the rest still meets."""
        names, refused = self._offered(features), dict[tuple[str, ...], Outcome]()
        served: set[tuple[str, ...]] = set()
        while untried := [each for each in self._engines(names, refused) if each and each not in served]:
            try:
                self._serve_all(untried[0])
                served.add(untried[0])
            except Refused as refusal:
                least, words = self._smallest(untried[0], [], refusal)
                refused[tuple(least)] = words
                evidence.meeting("refused", least)
        for trigger in self.known.shown_here(names):
            if any(other < trigger for other in self.known.all):
                continue
            if not (failure := self._failure([name for name in names if name in trigger], trigger)):
                evidence.meeting("right", trigger)
            elif not isinstance(failure, Refused):
                raise self._named(sorted(trigger), failure)
        if not (served or refused):  # Every feature is known to fail, which is no reason to pass.
            self._serve_all(names)
        if self._excused:
            raise self._excused[0]
        if refused:
            raise Unsupported("\n".join([*map(str, refused.values()), "Apart from that, the features served rightly."]))

    def _offered(self, features: Sequence[Feature]) -> list[str]:
        lacks = {feature.name: self.engine.lack(feature) for feature in features}
        for name in (name for name in lacks if lacks[name]):
            evidence.note(f"served without {name}. {lacks[name]}")
        offered = [name for name in lacks if not (lacks[name] or lacks[DEPENDS_ON.get(name, name)])]
        if not offered:
            raise Unsupported(next(filter(None, lacks.values())))
        return offered

    def _engines(self, names: list[str], refused: Collection[Collection[str]]) -> list[tuple[str, ...]]:
        for trigger in (each for each in self.known.all if each & COMBINED.keys() <= {*names}):
            evidence.note(f"kept apart, as known to fail: {spelt(trigger)}")
        # A connector that may not be given shared prefixes has nothing to show, so it needs another engine.
        clashes = [each - {SHARED} if "connector" in each else each for each in self.known.all]
        subsets = apart(names, [*clashes, *refused])
        return [tuple(name for name in subset if DEPENDS_ON.get(name, name) in subset) for subset in subsets]

    def _serve_all(self, names: Sequence[str]) -> None:
        clashes = [trigger.difference(names) for trigger in self.known.all]
        # What compiles does so once, so the probes get the engine first.
        for kinds in sorted(apart(self._kinds(names), clashes), key=lambda kinds: COMPILE_PROBES not in kinds):
            failure = self._failure(names, kinds)
            if failure and self.known.knows_culprits_of(failure):
                self._excused.append(failure)
            elif failure:
                raise failure if isinstance(failure, Refused) else self._named(*self._smallest(names, kinds, failure))
        evidence.meeting("right", names)
        if self.schedules:
            self._explore(names)

    def _explore(self, names: Sequence[str]) -> None:
        engine = self._with(names)
        explore(
            self.workloads.anew(engine),
            self.schedules,
            lambda requests: assert_served_right(engine.reference.audit(engine.generate(requests))),
            lambda failure, kinds: self.known.explain(failure, {*names, *kinds}),
        )

    def _kinds(self, names: Collection[str]) -> list[str]:
        mode = self.engine.mode
        # Where the suite wraps the layers, the warmup is the suite's, and knows no feature.
        own_warmup = mode.regional != "suite"
        judged = {
            COMPILE_PROBES: own_warmup and not mode.no_warmup,
            MODE_PROOF: mode.name != self.engine.backend.baseline and UNWATCHABLE.isdisjoint(names),
        }
        return [*KINDS, *(kind for kind in judged if judged[kind])]

    def _with(self, names: Collection[str]) -> Engine:
        return self.engine.with_features(COMBINED[name] for name in names)

    def _failure(self, names: Collection[str], kinds: Collection[str], only_boot: bool = False) -> Outcome | None:
        engine = self._with(names)
        try:
            if engine.facts and not only_boot:
                self._serve(engine, Setup.of(COMBINED[name] for name in names), kinds)
        except (Nonconformance, EngineFailure, Refused) as failure:
            engine.stop()  # What failed may have left a trace.
            return failure
        return None

    def _serve(self, engine: Engine, setup: Setup, kinds: Collection[str]) -> None:
        workloads, reference = self.workloads.anew(engine), engine.reference
        batches = Rush(workloads, reference, engine.facts, kinds).batches()
        warmed = [[workloads.within_warmup(request) for request in batch] for batch in batches]
        if COMPILE_PROBES in kinds:
            engine.compilations()
            runs = [engine.generate(batch) for batch in warmed]
            compiled = engine.compilations()
        if COMPILE_PROBES not in kinds or warmed != batches:
            runs = [engine.generate(batch) for batch in batches]
        audit = [entry for run in runs for entry in reference.audit(run)]
        assert_served_right(audit)
        assert_each_distributed_right(audit)
        evidence.measure("preemptions", sum(run.counters.get("vllm:num_preemptions", 0) for run in engine.runs))
        if SHARED in kinds:  # Without it, a connector has nothing to load.
            setup.require_shown_in(engine.runs)
        if MODE_PROOF in kinds:
            runs = [serve_together(engine, batch, watch=True) for batch in workloads.watched_batches()[:2]]
            assert_mode_ran(runs, engine.backend, engine.mode, engine.served_traits)
        # Last, so that a known compilation hides nothing else.
        if COMPILE_PROBES in kinds:
            assert_nothing_compiled(compiled, "The busy workload compiled", engine.blind_probes)

    def _smallest(self, names: Sequence[str], kinds: Sequence[str], failure: Outcome) -> tuple[list[str], Outcome]:
        """Features first, as each that goes makes the later boots quicker."""
        last = failure

        def fails(some_names: Sequence[str], some_kinds: Sequence[str]) -> bool:
            nonlocal last
            if any(DEPENDS_ON.get(name, name) not in some_names for name in some_names):
                return False
            if "compiled" in first_line(str(failure)):
                self.engine.stop()
            found = self._failure(some_names, some_kinds, only_boot=isinstance(failure, Refused | Blocked))
            if isinstance(found, Refused) and isinstance(failure, Blocked):
                raise found  # Among several ranks, a worker's refusal looks like any other failure.
            both_refused = isinstance(found, Refused) and isinstance(failure, Refused)
            alike = both_refused or bool(found and found.is_like(failure))
            last = found if found and alike else last
            return alike

        names = smallest(names, lambda rest: fails(rest, kinds), in_halves=False)
        kinds = [] if not kinds or fails(names, []) else smallest(kinds, lambda rest: fails(names, rest))
        return [*names, *kinds], last

    def _named(self, parts: Sequence[str], failure: Outcome) -> Outcome:
        evidence.meeting("wrong", parts)
        named = type(failure)(f"{headline(parts)}\n{failure}")
        named.culprits = failure.culprits
        return named
