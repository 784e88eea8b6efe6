"""Whether one run, or one shard of a run, holds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from vllm_conformance.results.reader import Report
from vllm_conformance.results.records import Record, standing
from vllm_conformance.results.ruling import Verdict
from vllm_conformance.results.text import counted, first_line, printable, some_of

_PROVING = ("pass", "fail", "crash", "timeout")
_MOST_CASES_LISTED = 200
_READ_SOURCE = ("/dispatch.source", "/dispatch.installed-source")
ENDPOINT_ONLY = "covers an endpoint only"
NOTHING_PROVED = "nothing was proved: no case got an answer from an engine"


def judge_run(report: Report) -> Verdict:
    lines = [*defects(report), *build_mismatches([report]), *surprises([report])]
    if not proves_something(report.cases):
        lines.append(NOTHING_PROVED)
    return Verdict(not lines, [printable(line) for line in lines])


def caveats(reports: Sequence[Report]) -> list[str]:
    """Why the reports say less than that a backend works, each as the end of a sentence."""
    found = [ENDPOINT_ONLY] if any(report.selection.get("endpoint") for report in reports) else []
    stand_ins = dict.fromkeys(stand_in for report in reports for stand_in in report.stand_ins)
    return found + [f"is a rehearsal with {stand_in}, which says nothing of the hardware" for stand_in in stand_ins]


def proves_something(cases: Iterable[Record]) -> bool:
    return any(case["status"] in _PROVING for case in served(cases))


def served(cases: Iterable[Record]) -> list[Record]:
    """Reading source serves no request, so it counts only where there is nothing else."""
    everything = list(cases)
    return [case for case in everything if not case["id"].endswith(_READ_SOURCE)] or everything


def defects(report: Report) -> list[str]:
    """What keeps the report from being the whole record of one run, whatever its cases say."""
    if not report.records:
        return [f"{report.directory}: the report is {'cut short in its first line' if report.torn else 'empty'}"]
    found = []
    if not report.ended:
        found.append("the report is cut short: it does not close with an end record (killed, or still running)")
    if report.interrupted:
        found.append("the run was interrupted")
    plans = report.of_type("plan")
    if not plans:
        found.append("the report has no plan")
    if len(report.of_type("run")) > 1 or any(plan != plans[0] for plan in plans):
        found.append("the file holds more than one run")

    planned = set(report.plan)
    recorded = Counter(case["id"] for case in report.cases)
    for what, ids in (
        ("planned but missing", [case_id for case_id in report.plan if case_id not in recorded]),
        ("duplicated", [case_id for case_id, times in recorded.items() if times > 1]),
        ("not in the plan", [case_id for case_id in recorded if case_id not in planned]),
    ):
        if ids:
            found.append(f"{counted(len(ids), 'case')} {what}: {some_of(ids)}")
    return [f"{report.directory}: {defect}" for defect in found]


def build_mismatches(reports: Sequence[Report]) -> list[str]:
    """A backend's results count together only when they come from one build."""
    first: dict[str | None, tuple[Report, Record]] = {}
    lines = []
    for report in reports:
        for environment in report.environments:
            backend, build = environment.get("backend"), environment["build"]
            earlier, earlier_build = first.setdefault(backend, (report, build))
            if build != earlier_build:
                where = f"{earlier.directory} and {report.directory} come"
                if earlier is report:
                    where = f"{report.directory} comes"
                changes = "; ".join(differences(earlier_build, build))
                lines.append(f"{where} from different builds of {backend or 'the stack'}: {changes}")
    return list(dict.fromkeys(lines))


def differences(one: Record, other: Record) -> list[str]:
    return [
        f"{name} {one.get(name, 'absent')} against {other.get(name, 'absent')}"
        for name in sorted(one.keys() | other.keys())
        if one.get(name, ...) != other.get(name, ...)
    ]


def surprises(reports: Sequence[Report]) -> list[str]:
    """Unexpected cases, then the problems of the run itself, which every shard repeats."""
    cases = [case for report in reports for case in report.cases if standing(case) == "unexpected"]
    lines = [describe(case) for case in cases[:_MOST_CASES_LISTED]]
    if len(cases) > len(lines):
        lines.append(f"and {counted(len(cases) - len(lines), 'more unexpected case')}")
    return lines + list(dict.fromkeys(problem for report in reports for problem in report.problems))


def describe(case: Record) -> str:
    line = f"{case['id']}: {case['status']}"
    if case["status"] != "pass" and case["message"].strip():
        line += f": {first_line(case['message'])}"
    return f"{line} ({case['problem']})" if case.get("problem") else line
