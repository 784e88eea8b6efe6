"""Serves the busy workload with several features at once, and takes a failure apart."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import combinations

from vllm_conformance.core import evidence
from vllm_conformance.core.errors import (
    Blocked,
    EngineFailure,
    Nonconformance,
    Outcome,
    Recompiled,
    Refused,
    looking_into,
)
from vllm_conformance.core.meetings import (
    COMPILE_PROBES,
    FEATURES,
    IMPLIED,
    KINDS,
    MODE_PROOF,
    SHARED,
    TRAFFIC_OF,
    spelt,
)
from vllm_conformance.core.subsets import apart, smallest
from vllm_conformance.handles.engine import Engine
from vllm_conformance.handles.handle import Handle
from vllm_conformance.handles.inside import Inside
from vllm_conformance.oracle.assertions import assert_each_distributed_right, assert_served_right
from vllm_conformance.oracle.proofs import assert_mode_ran, assert_nothing_compiled
from vllm_conformance.planning.combinations import COMBINED, DEPENDS_ON, Clash, engines_apart
from vllm_conformance.planning.features import Feature, Setup
from vllm_conformance.results.known.triggers import Triggers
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
    # Known failures that were met. They wait until the rest has been served.
    _waiting: list[Outcome] = field(default_factory=list)
    # What may not be served together, and what has been.
    _clashes: list[Clash] = field(default_factory=list)
    _met: list[set[str]] = field(default_factory=list)

    def assert_right(self, features: Sequence[Feature]) -> None:
        """What is refused, or known to fail, is kept apart, so that the rest still meets."""
        names, refusals = self._offered(features), list[Outcome]()
        for trigger in self.known.among(names):
            self._try_trigger(trigger)
        served: set[tuple[str, ...]] = set()
        while untried := [each for each in engines_apart(names, self._clashes) if each not in served]:
            try:
                self._serve_all(untried[0])
                served.add(untried[0])
            except Refused as refusal:
                least, words = self._smallest(untried[0], [], refusal)
                refusals.append(words)
                self._clashes.append(frozenset(least))
                evidence.meeting("refused", least)
        self._record_unmet(names)
        if not (served or refusals or self._waiting):  # Every feature is known to fail, which is no reason to pass.
            self._serve_all(names)
        if self._waiting:
            raise max(self._waiting, key=lambda failure: not self.known.covers(failure))
        if refusals:
            refused = tuple(sorted({name for each in refusals for name in each.record.culprits}))
            others = [*map(str, refusals[1:]), "Apart from that, the features served rightly."]
            raise refusals[0].amended(*others, culprits=refused)

    def _offered(self, features: Sequence[Feature]) -> list[str]:
        lacks = {feature.name: self.engine.handle.lack(feature) for feature in features}
        for name in (name for name in lacks if lacks[name]):
            evidence.note(f"served without {name}. {' '.join(str(lacks[name]).splitlines())}")
        offered = [name for name in lacks if not (lacks[name] or lacks[DEPENDS_ON.get(name, name)])]
        if not offered:
            raise next(filter(None, lacks.values()))
        return offered

    def _try_trigger(self, trigger: Clash) -> None:
        """Finds the least that must be kept apart. Where that would cost a pair of features, the engine is asked."""
        names, is_shown = [name for name in FEATURES if name in trigger], self.known.is_shown_here(trigger)
        own = [TRAFFIC_OF[name] for name in names if name in TRAFFIC_OF]
        costs_a_pair = trigger <= {*names, *own}
        implied = [kind for kind in own if kind not in trigger]
        # The trigger with more and more of its features' own traffic, as far as no other fault is in the way.
        whole = trigger.union(implied)
        ladder = (trigger.union(some) for size in range(len(implied) + 1) for some in combinations(implied, size))
        rungs = [parts for parts in ladder if not any(clash <= parts for clash in self._clashes)]
        for parts in (parts for parts in rungs if costs_a_pair or (is_shown and parts == whole)):
            with evidence.aside():
                failure = self._failure(names, parts)
            if isinstance(failure, Refused):
                return  # The row's own engine meets the refusal.
            if failure:
                self._waiting.extend([self._named(trigger, failure)] if is_shown else [])
                self._keep_apart(parts if costs_a_pair else trigger)
                return
        if whole in rungs and is_shown:
            evidence.meeting("right", trigger)
        # An error near its bound may be hidden here, and show beside another feature. A crash is there or it is not.
        may_be_gone = costs_a_pair and self.known.ends_the_engine(trigger)
        with evidence.aside():
            if rungs and (not may_be_gone or any(self._failure(names, kinds) for kinds in self._traffic(names))):
                self._keep_apart(trigger)

    def _keep_apart(self, clash: Clash) -> None:
        self._clashes.append(clash)
        evidence.note(f"kept apart, as known to fail: {spelt(clash)}")

    def _record_unmet(self, names: Sequence[str]) -> None:
        of_traffic = {kind: name for name, kind in TRAFFIC_OF.items() if name in names}
        clashing = ({of_traffic.get(part, part) for part in clash} for clash in self._clashes)
        for pair in sorted({*map(frozenset, combinations(names, 2)), *map(frozenset, clashing)}, key=sorted):
            if len(pair) == 2 and pair.intersection(names) and not any(pair <= parts for parts in self._met):
                evidence.meeting("apart", pair)

    def _traffic(self, names: Collection[str]) -> list[list[str]]:
        """The sets of kinds that this engine serves. What compiles does so once, so the probes get it first."""
        mode = self.engine.mode
        # Where the suite wraps the layers, the warmup is the suite's, and knows no feature.
        judged = {
            COMPILE_PROBES: mode.regional != "suite" and not mode.no_warmup,
            MODE_PROOF: mode.name != self.engine.backend.baseline and UNWATCHABLE.isdisjoint(names),
        }
        kinds = [*KINDS, *filter(judged.get, judged)]
        subsets = apart(kinds, [clash.difference(names) for clash in self._clashes])
        return sorted(subsets, key=lambda subset: COMPILE_PROBES not in subset)

    def _serve_all(self, names: Sequence[str]) -> None:
        for kinds in self._traffic(names):
            failure = self._failure(names, kinds)
            if isinstance(failure, Refused):
                raise failure
            if failure and not self.known.knows_culprits_of(failure):
                with looking_into(failure):
                    raise self._named(*self._smallest(names, kinds, failure))
            self._waiting.extend(filter(None, [failure]))
            # A feature that no request used has met nothing.
            self._met.append({*(name for name in names if TRAFFIC_OF.get(name, name) in (name, *kinds)), *kinds})
            evidence.meeting("right", self._met[-1].difference(IMPLIED))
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

    def _with(self, names: Collection[str]) -> Handle:
        return self.engine.handle.with_features(COMBINED[name] for name in names)

    def _failure(self, names: Collection[str], kinds: Collection[str], only_boot: bool = False) -> Outcome | None:
        engine = self._with(names)
        try:
            if engine.facts and not only_boot:
                self._serve(engine, Setup.of(COMBINED[name] for name in names), kinds)
        except (Nonconformance, EngineFailure, Refused) as failure:
            self.engine.boot.stop()  # What failed may have left a trace.
            return failure.amended(features=tuple(sorted(names)))
        return None

    def _serve(self, engine: Handle, setup: Setup, kinds: Collection[str]) -> None:
        workloads, reference = self.workloads.anew(engine), engine.reference
        batches = Rush(workloads, reference, engine.facts, kinds).batches()
        warmed = [[workloads.within_warmup(request) for request in batch] for batch in batches]
        if COMPILE_PROBES in kinds:
            Inside(engine).compilations()
            runs = [engine.generate(batch) for batch in warmed]
            compiled = Inside(engine).compilations()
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
            assert_nothing_compiled(compiled, "The busy workload compiled", Inside(engine).blind_probes)

    def _smallest(self, names: Sequence[str], kinds: Sequence[str], failure: Outcome) -> tuple[list[str], Outcome]:
        """Features first, as each that goes makes the later boots quicker."""
        last, implied = failure, [kind for kind in kinds if kind in IMPLIED]
        kinds = [kind for kind in kinds if kind not in IMPLIED]

        def fails(some_names: Sequence[str], some_kinds: Sequence[str]) -> bool:
            nonlocal last
            if any(DEPENDS_ON.get(name, name) not in some_names for name in some_names):
                return False
            if isinstance(failure, Recompiled):
                self.engine.boot.stop()
            with evidence.aside():
                found = self._failure(some_names, [*some_kinds, *implied], isinstance(failure, Refused | Blocked))
            if isinstance(found, Refused) and isinstance(failure, Blocked):
                raise found  # Among several ranks, a worker's refusal may look like any other failure.
            both_refused = isinstance(found, Refused) and isinstance(failure, Refused)
            alike = both_refused or bool(found and found.is_like(failure))
            last = found if found and alike else last
            return alike

        names = smallest(names, lambda rest: fails(rest, kinds), in_halves=False)
        kinds = [] if not kinds or fails(names, []) else smallest(kinds, lambda rest: fails(names, rest))
        return [*names, *kinds], last

    def _named(self, parts: Iterable[str], failure: Outcome) -> Outcome:
        evidence.meeting("wrong", parts := sorted(parts))
        return failure.amended(trigger=tuple(parts))
