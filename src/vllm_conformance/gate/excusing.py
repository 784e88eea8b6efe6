"""Applies known-failure entries to saved reports, beside those that were in force when they ran."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import date

from vllm_conformance.core.outcome_record import OutcomeRecord
from vllm_conformance.gate.devices import MARK
from vllm_conformance.gate.losses import Loss
from vllm_conformance.results.known import KnownFailures
from vllm_conformance.results.reader import Report, backend_of
from vllm_conformance.results.records import standing


def excuse(report: Report, known: KnownFailures, usual_cases: Callable[[str], Sequence[str]], today: date) -> None:
    """Only what has been read changes. No entry can excuse a backend that was not there."""
    for backend, environment in {each["backend"]: each for each in report.environments if each.get("backend")}.items():
        version, device = str(environment["build"].get("vllm")), environment.get("device") or ""
        here = known if environment.get("cpu_flags") is None else known.on_cpu(environment["cpu_flags"])
        cases = [case for case in report.cases if backend_of(case["id"]) == backend]
        for case in cases:
            if standing(case) in ("known", "upstream") or case.get("flaky"):
                continue
            judged = here.judge(case["id"], OutcomeRecord.of(case), version, device, today)
            if judged.known or judged.problem:
                case.update(vars(judged))
        whole = usual_cases(backend) if any(entry.is_scope for entry in here.entries) else ()
        report.records[1:1] = here.scopes(backend, cases, whole, version, device)
        # Patterns are not held to the list of cases, which may have changed since the report was made.
        report.problems += here.expired([backend], version, device, today)


def accepts(reports: Sequence[Report], known: KnownFailures, today: date, loss: Loss) -> bool:
    backend = backend_of(loss.id)
    own = next((each for report in reports for each in report.environments if each.get("backend") == backend), {})
    version, device = str(own.get("build", {}).get("vllm")), own.get("device") or ""
    case_id = backend.partition(MARK)[0] + loss.id.removeprefix(backend)
    return known.judge(case_id, OutcomeRecord.of(loss.case), version, device, today).known
