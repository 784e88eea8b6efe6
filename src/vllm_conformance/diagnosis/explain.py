"""Runs one case again under pytest, and while its engine is at hand, takes its failure apart."""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from vllm_conformance.core.errors import EngineFailure, Nonconformance, Outcome, UsageError
from vllm_conformance.diagnosis.modules import look_inside
from vllm_conformance.diagnosis.switches import Switchboard
from vllm_conformance.diagnosis.traffic import Shrinker
from vllm_conformance.diagnosis.trials import Attempt, Bench, Failed
from vllm_conformance.pool.pool import EnginePool
from vllm_conformance.results.explanation import Explanation
from vllm_conformance.session.context import CONTEXT, case_of

NOT_IN_THE_OUTPUT = "Every request was served right. The case objects to no number, so its message is the diagnosis."


@dataclass
class Explainer:
    """A pytest plugin."""

    explanation: Explanation
    tensors: Path
    # It is called with the smallest attempt that fails, on an engine that is as the case had it.
    then: Callable[[Bench, Attempt, Failed], None] | None = None
    tries_switches: bool = True
    raised: list[Exception] = field(default_factory=list)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> Generator[None, object, object]:
        pool, capture = (
            pyfuncitem.config.stash[CONTEXT].pool,
            pyfuncitem.config.pluginmanager.getplugin("capturemanager"),
        )

        def say(text: str) -> None:
            with capture.global_and_fixture_disabled():
                print(f"[{text}]", file=sys.stderr, flush=True)

        if (case := case_of(pyfuncitem)) and str(case.id) != self.explanation.case and case.sharers:
            return (yield)  # It only shares the boot.
        pool.history = []
        try:
            result = yield
        except (Nonconformance, EngineFailure) as failure:
            self.explanation.failure = str(failure)
            try:
                self._take_apart(pool, failure, say)
            except Exception as error:  # pytest would take it for the case's own outcome.
                self.raised.append(error)
            raise
        except (Outcome, UsageError) as other:
            self.raised.append(UsageError(f"the case cannot be run here: {other}"))
            raise
        self.explanation.left = "The case passes here."
        return result

    def _take_apart(self, pool: EnginePool, failure: Outcome, say: Callable[[str], None]) -> None:
        history, pool.history, bench, explanation = pool.history or [], None, Bench(pool), self.explanation
        found = bench.first_attempt(history, failure.status)
        if history and not found:
            found = bench.lone_attempt(history[-1], failure.record.clause)
        if not found:
            if not history and failure.status == "blocked":
                raise UsageError(f"the case cannot be run here: {failure}")
            explanation.left = NOT_IN_THE_OUTPUT if history else "The case serves nothing that can be served again."
            return
        first = found[0].spec
        board = Switchboard(bench, *found)
        say("simplifying the engine")
        board.simplify()
        say("shrinking the traffic")
        shrinker = Shrinker(bench, board.attempt, board.failed)
        shrinker.shrink()
        attempt, failed = board.attempt, board.failed = shrinker.attempt, shrinker.failed
        explanation.failure = str(failed.failure)
        for number, batch in enumerate(attempt.batches, 1):
            before = f"batch {number}, " if len(attempt.batches) > 1 else ""
            explanation.traffic += [f"{before}request {row}: {each}" for row, each in enumerate(batch.requests)]
        if isinstance(failed.failure, EngineFailure):
            explanation.frame = failed.failure.frame
            explanation.left = "The engine gives no answer, so no module can be judged."
        else:
            say("judging each module")
            look_inside(bench, attempt, failed, explanation, self.tensors)
        if self.tries_switches:
            say("trying switches")
            board.try_the_rest(first.mode.name)
        explanation.switches = board.tried
        if self.then:
            self.then(bench, attempt, failed)
