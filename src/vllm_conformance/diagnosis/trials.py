"""Serves a case's traffic again, changed or on a changed engine, and says whether it still fails."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from vllm_conformance.core import evidence
from vllm_conformance.core.errors import EngineFailure, Malformed, Nonconformance, Outcome, Unproved
from vllm_conformance.core.pooling import PoolingRun
from vllm_conformance.core.tables import merged
from vllm_conformance.core.traffic import Run
from vllm_conformance.engine.protocol import Generate, Pool
from vllm_conformance.handles.handle import Handle
from vllm_conformance.oracle.assertions import (
    assert_distributed_right,
    assert_each_distributed_right,
    assert_served_right,
)
from vllm_conformance.oracle.vectors import assert_vectors_match
from vllm_conformance.pool.history import Sent
from vllm_conformance.pool.pool import EnginePool
from vllm_conformance.specs.spec import SIBLING, EngineSpec

Batch = Generate | Pool
# An error that is shrunk to the very edge of its bound would be hard to tell from noise.
CLEARLY_OVER = 2.0


@dataclass(frozen=True)
class Attempt:
    spec: EngineSpec
    overrides: Mapping[str, Any]
    # The last is judged. Those before it leave what it needs, such as a cached prefix. None at all: it only boots.
    batches: tuple[Batch, ...]

    def with_arguments(self, **arguments: Any) -> Attempt:
        return replace(self, overrides=merged(self.overrides, arguments))

    def with_spec(self, **changes: Any) -> Attempt:
        return replace(self, spec=replace(self.spec, **changes))

    def with_requests(self, batch: int, requests: Sequence[Any]) -> Attempt:
        changed = msgspec.structs.replace(self.batches[batch], requests=list(requests))
        return replace(self, batches=(*self.batches[:batch], changed, *self.batches[batch + 1 :]))


@dataclass(frozen=True)
class Failed:
    failure: Outcome
    # The largest error over its limit; 0 for a failure that has no size.
    size: float
    run: Run | PoolingRun | None

    def is_like(self, other: Failed) -> bool:
        """Wrong logprobs and wrong tokens are one fault at two sizes, so only crashes must agree any further."""
        if isinstance(other.failure, Nonconformance):
            clear = not 1 < self.size < min(CLEARLY_OVER, 0.9 * other.size)
            return isinstance(self.failure, Nonconformance) and self.is_malformed == other.is_malformed and clear
        return self.failure.is_like(other.failure)

    @property
    def is_malformed(self) -> bool:
        return isinstance(self.failure, Malformed)


class Bench:
    def __init__(self, pool: EnginePool) -> None:
        self.pool = pool
        self._engines: list[tuple[object, Handle]] = []

    def engine(self, attempt: Attempt) -> Handle:
        """The pool knows an engine by its name, so each configuration gets a new one."""
        spec = attempt.spec
        identity = (spec.name, spec.variables, spec.setup.features, dict(attempt.overrides))
        if not (known := next((engine for each, engine in self._engines if each == identity), None)):
            setup = replace(spec.setup, name=f"{spec.setup.name}{SIBLING}{len(self._engines)}", served=False)
            known = Handle(self.pool, replace(spec, setup=setup), attempt.overrides)
            self._engines.append((identity, known))
        return known

    def serve(self, attempt: Attempt) -> Run | PoolingRun | None:
        engine, run = self.engine(attempt), None
        _ = engine.facts
        for batch in attempt.batches:
            run = (
                engine.pool(batch.requests, keep_prefixes=batch.keep_prefixes, resets=batch.resets)
                if isinstance(batch, Pool)
                else engine.generate(
                    batch.requests, draw=batch.draw, keep_prefixes=batch.keep_prefixes, resets=batch.resets
                )
            )
        return run

    def failure(self, attempt: Attempt, fresh: bool = False) -> Failed | None:
        """Raises Unsupported or SuiteError if the attempt cannot be made."""
        if fresh:
            self.pool.stop()
        try:
            return self.judged(attempt, self.serve(attempt))
        except EngineFailure as failure:
            return Failed(failure, 0, None)

    def judged(self, attempt: Attempt, run: Run | PoolingRun | None) -> Failed | None:
        reference, seen = self.engine(attempt).reference, evidence.begin()
        try:
            if isinstance(run, PoolingRun):
                assert_vectors_match(reference.audit_vectors(run))
            elif run:
                assert_served_right(audit := reference.audit(run))
                assert_each_distributed_right(audit)
                assert_distributed_right(audit)
        except Nonconformance as failure:
            sizes = (value for name, value in seen.measurements.items() if name.endswith("error / limit"))
            return Failed(failure, max(sizes, default=0), run)
        except Unproved:
            pass
        return None

    def first_attempt(self, history: Sequence[Sent], status: str) -> tuple[Attempt, Failed] | None:
        """The last that the case sent and that failed as the case did, after all that the same boot had served."""
        for index, sent in reversed(list(enumerate(history))):
            earlier = (each.workload for each in history[: index + 1] if each.boot == sent.boot)
            attempt = Attempt(sent.spec, sent.overrides, tuple(filter(None, earlier)) if sent.workload else ())
            outcome = sent.outcome
            failed = Failed(outcome, 0, None) if isinstance(outcome, EngineFailure) else self.judged(attempt, outcome)
            if failed and failed.failure.status == status:
                return attempt, failed
        return None

    def lone_attempt(self, sent: Sent, clause: str) -> tuple[Attempt, Failed] | None:
        """A case may judge each decode apart, and so see an error that the whole batch averages away."""
        if not (isinstance(sent.outcome, Run) and sent.workload):
            return None
        whole = Attempt(sent.spec, sent.overrides, (sent.workload,))
        for entry in self.engine(whole).reference.audit(sent.outcome):
            try:
                assert_served_right([entry.without_prompt()])
            except Nonconformance as failure:
                alone = whole.with_requests(0, [replace(entry.completion.request, prompt_logprobs=None)])
                if failure.record.clause == clause and (failed := self.failure(alone)):
                    return alone, failed
        return None
