"""Runs one case again under pytest, and while its engine is at hand, takes its failure apart."""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from vllm_conformance.core.errors import EngineFailure, Nonconformance, Outcome, UsageError
from vllm_conformance.diagnosis.export import Exporter
from vllm_conformance.diagnosis.modules import look_inside
from vllm_conformance.diagnosis.switches import Switchboard
from vllm_conformance.diagnosis.traffic import Shrinker
from vllm_conformance.diagnosis.trials import Bench
from vllm_conformance.engine.http.calls import Exchange
from vllm_conformance.pool.history import CaseHistory
from vllm_conformance.pool.pool import EnginePool
from vllm_conformance.results.explanation import Culprit, Explanation
from vllm_conformance.session.context import CONTEXT, case_of
from vllm_conformance.specs.spec import EngineSpec

MOST_CALLS = 8
NOT_IN_THE_OUTPUT = "Every request was served right. The case objects to no number, so its message is the diagnosis."


@dataclass
class Explainer:
    """A pytest plugin."""

    explanation: Explanation
    tensors: Path
    exporter: Exporter | None = None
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
        self.tensors.parent.mkdir(parents=True, exist_ok=True)
        pool.history = CaseHistory(self.tensors)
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
        assert pool.history
        whole, pool.history, bench, explanation = pool.history, None, Bench(pool), self.explanation
        if whole.called and self.tensors.exists():
            self._of_operator(bench, whole.called, failure)
            return
        history = whole.sent
        found = bench.first_attempt(history, failure.status)
        if history and not found:
            found = bench.lone_attempt(history[-1], failure.record.clause)
        # What the offline engine gets wrong too is easier to look into there.
        if whole.server and whole.exchanges and not (found and bench.failure(found[0])):
            self._of_server(bench, whole.server, whole.exchanges, failure)
            return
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
        if self.exporter:
            self.exporter.write_traffic(bench, attempt, failed)

    def _of_operator(self, bench: Bench, spec: EngineSpec, failure: Outcome) -> None:
        explanation, record = self.explanation, failure.record
        explanation.frame, explanation.is_call = failure.frame, True
        if record.culprits:
            explanation.culprit = Culprit(record.culprits[0], record.culprits[0], record.place)
        if self.exporter:
            self.exporter.write_call(bench, spec)

    def _of_server(self, bench: Bench, spec: EngineSpec, batches: list[list[Exchange]], failure: Outcome) -> None:
        self.explanation.frame = failure.frame
        self.explanation.traffic = [str(exchange.call) for exchange in batches[-1][:MOST_CALLS]]
        self.explanation.left = "The fault shows in the server only, so what is left is its front end."
        if self.exporter:
            self.exporter.write_exchanges(bench, spec, batches)
