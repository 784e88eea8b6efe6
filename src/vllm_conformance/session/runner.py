"""Runs a case, names its outcome, and attaches its records to pytest's report."""

from __future__ import annotations

import inspect
import time
import traceback
from collections.abc import Generator
from datetime import date
from typing import Any

import pytest

from vllm_conformance.core import evidence
from vllm_conformance.core.errors import (
    Nonconformance,
    Outcome,
    OutOfTime,
    SuiteError,
    Timeout,
    Unproved,
    UsageError,
)
from vllm_conformance.core.facts import REFUSABLE
from vllm_conformance.core.outcome_record import OutcomeRecord
from vllm_conformance.core.secrets import without_secrets
from vllm_conformance.core.unsupported import not_from_outside
from vllm_conformance.lab.handle import Engine
from vllm_conformance.lab.limits import require_capable, require_equipped
from vllm_conformance.planning.plan import Case
from vllm_conformance.results.known import Judgement
from vllm_conformance.results.records import Record
from vllm_conformance.session.context import Context, case_of
from vllm_conformance.session.endings import shortage_in
from vllm_conformance.session.samples import SampledCase, Samples, SampleSize

# An attribute of pytest's report, which xdist carries to the controller.
RECORDS = "vc_records"


class Runner:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._evidence = evidence.Evidence()
        self._introduced: set[str | None] = set()
        self._samples = Samples(is_only_model=len(context.selection.models) == 1)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool | None:
        """Once the time is up, a case is passed over without a word. The recorder lists them."""
        return True if case_of(item) and time.monotonic() > self._context.deadline else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        self._evidence = evidence.begin()

    @pytest.hookimpl(wrapper=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> Generator[None, object, object]:
        case = case_of(pyfuncitem)
        if not case:
            return (yield)
        if case.requirement.inside and self._context.selection.endpoint:
            raise not_from_outside()
        self._context.lab.progress.begin(str(case.id))
        self._context.lab.require_present(self._context.spec_of(case))
        self._require_capabilities(case)
        engine = pyfuncitem.funcargs.get("engine")
        runs = engine.runs if isinstance(engine, Engine) else []
        try:
            result = yield
        except Unproved:
            # The workload is not to blame for missing what the engine left out.
            case.requirement.setup.require_shown_in(runs)
            raise
        except KeyboardInterrupt:
            if not (seconds := self._context.lab.progress.hung_for):
                raise
            # A CI job that is ended for taking too long should still say why it did.
            pyfuncitem.session.shouldstop = "interrupted"
            self._context.lab.stop(gently=False)
            raise Timeout("The engine hung.", f"It had been silent for {seconds:.0f} s when the run ended.") from None
        case.requirement.setup.require_shown_in(runs)
        evidence.witness("the check reached the behaviour that it is about", self._evidence.witnesses)
        return result

    @pytest.hookimpl(specname="pytest_pyfunc_call")
    def pytest_pyfunc_call_with_samples(self, pyfuncitem: pytest.Function) -> bool | None:
        """A check that asks for `sample` is called once for each sample that it takes."""
        case, stack = case_of(pyfuncitem), self._context.lab.stack
        given: dict[str, Any] = pyfuncitem.funcargs
        if not (case and isinstance(given.get("sample"), SampleSize)):
            return None

        def check(sample: SampleSize) -> None:
            own = given | {"sample": sample, "workloads": given["workloads"].anew(given["engine"])}
            pyfuncitem.obj(**{name: own[name] for name in inspect.signature(pyfuncitem.obj).parameters})

        def is_known(failure: Outcome) -> bool:
            return self._judged(case, self._ended(case, failure)).known

        is_named = self._context.known.may_fail_after_boot(str(case.id), stack().build["vllm"], stack().device)
        self._samples.take(SampledCase(case, given["engine"], check, is_known if is_named else None))
        return True

    def _require_capabilities(self, case: Case) -> None:
        spec, needs, stack = self._context.spec_of(case), case.requirement.needs, self._context.lab.stack()
        engine = Engine(self._context.lab, spec)
        require_capable(spec, needs, lambda: engine.traits)
        require_equipped(spec, stack)
        for capability in sorted(set(REFUSABLE).intersection(needs)):
            if words := engine.facts.refused.get(capability):
                raise Nonconformance(
                    f"The platform refuses {capability}: {words}",
                    f"Backend {case.backend.name} declares no such limit.",
                )
        if stack.count_error and spec.setup.devices > 1:
            evidence.note(f"several ranks were tried, as the platform cannot count its devices: {stack.count_error}")

    def pytest_keyboard_interrupt(self) -> None:
        if "lab" in vars(self._context):
            self._context.lab.send_log(to_the_end=True)

    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        case, following = case_of(item), case_of(nextitem)
        if case and not (following and self._context.spec_of(following).name == self._context.spec_of(case).name):
            self._context.lab.stop()
        if case and not (following and following.id.group == case.id.group):
            self._context.lab.forget_model()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        case = case_of(item)
        if not case or (call.when == "setup" and not call.excinfo):
            return report
        lab = self._context.lab
        error = call.excinfo.value if call.excinfo else None
        if isinstance(error, OutOfTime):  # Both parties may be in the middle of an answer.
            lab.stop(gently=False)
            lab.references.close()
            error = error.found or error
        records = [*self._introduction(case), *lab.drain_records()]
        if isinstance(error, OutOfTime):
            records.append({"type": "stopped", "id": str(case.id)})
            report.outcome, report.longrepr = "skipped", (report.location[0], 0, "The time budget ended.")
        elif call.when != "teardown":
            record = self._case_record(case, error, call.duration)
            _show(report, record)
            if lacking := shortage_in(error):
                # The case is left out, so that a resumed run does it again.
                records.append({"type": "shortage", "message": lacking})
            else:
                records.append(record)
            records += [{"type": "refusal", "message": str(error)}] if isinstance(error, UsageError) else []
        elif error:
            records.append({"type": "problem", "message": f"ending {case.id} failed: {error}"})
        records.append({"type": "seconds", "seconds": dict(lab.progress.seconds)})
        lab.progress.seconds.clear()
        setattr(report, RECORDS, records)
        return report

    def _introduction(self, case: Case) -> list[Record]:
        lab = self._context.lab
        backend = lab.active_backend() if lab.absence(case.backend) else case.backend
        name = backend.name if backend else None
        if name in self._introduced:
            return []
        self._introduced.add(name)
        files = [f"{checksum} {file}" for file, checksum in lab.stack().sources.items()]
        return [self._context.environment_record(backend), *([{"type": "sources", "files": files}] if files else [])]

    def _judged(self, case: Case, ended: OutcomeRecord) -> Judgement:
        stack = self._context.lab.stack()
        return self._context.known.judge(str(case.id), ended, stack.build["vllm"], stack.device, date.today())

    def _ended(self, case: Case, error: BaseException | None) -> OutcomeRecord:
        if error is None:
            return OutcomeRecord("pass", "")
        outcome, features = _outcome(error), tuple(feature.name for feature in case.requirement.setup.features)
        size = evidence.size() if outcome.record.error is None else {}
        return outcome.amended(features=outcome.record.features or features, **size).record

    def _case_record(self, case: Case, error: BaseException | None, seconds: float) -> Record:
        ended = self._ended(case, error)
        options, present = self._context.options, not self._context.lab.absence(case.backend)
        # No entry can excuse a backend that is not there.
        judgement = self._judged(case, ended) if present else Judgement()
        more = ["--trust-remote-code"] if options["trust-remote-code"] else []
        more += [
            f"--{name}={options[name]}" for name in ("explore", "replay") if case.requirement.id.endswith(f".{name}")
        ]
        occasional = {"meetings": self._evidence.meetings, "fixed": judgement.fixed}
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
            "reproduce": case.command(self._context.selection, *more),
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
    return SuiteError(f"The suite raised {type(error).__name__}.", stack)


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
