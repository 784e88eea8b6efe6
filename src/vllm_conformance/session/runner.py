"""Runs a case, names its outcome, and attaches its records to pytest's report."""

from __future__ import annotations

import time
import traceback
from collections.abc import Generator
from datetime import date

import pytest

from vllm_conformance.core import evidence
from vllm_conformance.core.errors import (
    Outcome,
    OutOfTime,
    SuiteError,
    Timeout,
    UsageError,
)
from vllm_conformance.core.outcome_record import OutcomeRecord
from vllm_conformance.core.secrets import without_secrets
from vllm_conformance.engine.switches import with_switches
from vllm_conformance.planning.cases import Case
from vllm_conformance.results.known import Judgement
from vllm_conformance.results.records import Record
from vllm_conformance.session.attempts import Attempts
from vllm_conformance.session.context import Context, case_of
from vllm_conformance.session.endings import shortage_in

# An attribute of pytest's report, which xdist carries to the controller.
RECORDS = "vc_records"


class Runner:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._evidence = evidence.Evidence()
        self._introduced: set[str | None] = set()
        self._attempts = Attempts(context)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool | None:
        """Once the time is up, a case is passed over without a word. The recorder lists them."""
        return True if case_of(item) and time.monotonic() > self._context.deadline else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        self._evidence = evidence.begin()

    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        if not (case := case_of(pyfuncitem)):
            return None
        pool = self._context.pool
        pool.progress.begin(str(case.id))
        try:
            self._attempts.call(pyfuncitem, case, lambda failure: self._judged(case, self._ended(case, failure)).known)
        except KeyboardInterrupt:
            if not (seconds := pool.progress.hung_for):
                raise
            # A CI job that is ended for taking too long should still say why it did.
            pyfuncitem.session.shouldstop = "interrupted"
            pool.stop(gently=False)
            raise Timeout("The engine hung.", f"It had been silent for {seconds:.0f} s when the run ended.") from None
        return True

    def pytest_keyboard_interrupt(self) -> None:
        if "pool" in vars(self._context):
            self._context.pool.send_log(to_the_end=True)

    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        case, following = case_of(item), case_of(nextitem)
        if case and not (following and self._attempts.as_run(following).engine == self._attempts.as_run(case).engine):
            self._context.pool.retire()
        if case and not (following and following.id.group == case.id.group):
            self._context.pool.forget_model()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        case = case_of(item)
        if not case or (call.when == "setup" and not call.excinfo):
            return report
        pool = self._context.pool
        error = call.excinfo.value if call.excinfo else None
        if isinstance(error, OutOfTime):  # Both parties may be in the middle of an answer.
            pool.stop(gently=False)
            pool.references.close()
            error = error.found or error
        records = [*self._introduction(case), *pool.drain_records()]
        if isinstance(error, OutOfTime):
            records.append({"type": "stopped", "id": str(case.id)})
            report.outcome, report.longrepr = "skipped", (report.location[0], 0, "The time budget ended.")
        elif call.when != "teardown":
            record = self._case_record(self._attempts.as_run(case), error, call.duration)
            _show(report, record)
            if lacking := shortage_in(error):
                # The case is left out, so that a resumed run does it again.
                records.append({"type": "shortage", "message": lacking})
            else:
                records.append(record)
            records += [{"type": "refusal", "message": str(error)}] if isinstance(error, UsageError) else []
        elif error:
            records.append({"type": "problem", "message": f"ending {case.id} failed: {error}"})
        records.append({"type": "seconds", "seconds": dict(pool.progress.seconds)})
        pool.progress.seconds.clear()
        setattr(report, RECORDS, records)
        return report

    def _introduction(self, case: Case) -> list[Record]:
        pool = self._context.pool
        backend = pool.active_backend() if pool.absence(case.backend) else case.backend
        name = backend.name if backend else None
        if name in self._introduced:
            return []
        self._introduced.add(name)
        return [self._context.environment_record(backend)]

    def _judged(self, case: Case, ended: OutcomeRecord) -> Judgement:
        stack = self._context.pool.stack()
        return self._context.known.judge(str(case.id), ended, stack.build["vllm"], stack.device, date.today())

    def _ended(self, case: Case, error: BaseException | None) -> OutcomeRecord:
        if error is None:
            return OutcomeRecord("pass", "")
        outcome, features = _outcome(error), tuple(feature.name for feature in case.setup.features)
        size = evidence.size() if outcome.record.error is None else {}
        return outcome.amended(features=outcome.record.features or features, **size).record

    def _case_record(self, case: Case, error: BaseException | None, seconds: float) -> Record:
        ended = self._ended(case, error)
        options, present = self._context.options, not self._context.pool.absence(case.backend)
        # No entry can excuse a backend that is not there.
        judgement = self._judged(case, ended) if present else Judgement()
        more = ["--trust-remote-code"] if options["trust-remote-code"] else []
        more += [
            f"--{name}={options[name]}" for name in ("explore", "replay") if case.requirement.id.endswith(f".{name}")
        ]
        switches = {} if self._context.selection.endpoint else self._context.pool.stack().switches
        occasional = {"meetings": self._evidence.meetings, "fixed": judgement.fixed, "shipped": judgement.shipped}
        return {
            "type": "case",
            "id": str(case.id),
            "family": case.requirement.family,
            "backend": case.backend.name,
            "model": case.model.name,
            "mode": case.mode.name,
            "dtype": case.dtype,
            **ended.fields(),
            "known": judgement.known,
            "reason": judgement.reason,
            "link": judgement.link,
            "problem": judgement.problem,
            "reproduce": with_switches(case.command(*self._context.selection.options(), *more), switches),
            "engine": list(case.engine),
            "log": self._context.spec_of(case).log_name if present else "",
            "seconds": round(seconds, 3),
            "notes": self._evidence.notes,
            "measurements": self._evidence.measurements,
            # Passes are many, so only those whose subject is the error itself keep their plot.
            "plot": self._evidence.plot if error or case.requirement.family == "parity" else None,
        } | {name: value for name, value in occasional.items() if value}


def _outcome(error: BaseException) -> Outcome:
    if isinstance(error, Outcome):
        return error
    if isinstance(error, UsageError):
        return SuiteError("The case could not be run.", str(error))
    stack = "".join(traceback.format_exception(error, limit=-6))
    return SuiteError(f"The check raised {type(error).__name__}.", stack)


def _show(report: pytest.TestReport, record: Record) -> None:
    """Give pytest its own view of the outcome."""
    if record["problem"] or not (record["known"] or record["status"] in ("pass", "unsupported")):
        report.outcome = "failed"
        lines = (record["message"], record["problem"], f"Reproduce: {record['reproduce']}")
        report.longrepr = without_secrets("\n".join(filter(None, lines)))
    elif record["status"] != "pass":
        report.outcome = "skipped"
        report.longrepr = (
            report.location[0],
            report.location[1] or 0,
            without_secrets(record["reason"] or record["message"]),
        )
        if record["known"]:
            report.wasxfail = record["reason"]
