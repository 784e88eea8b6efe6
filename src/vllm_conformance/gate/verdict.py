"""What is wrong with a run as a whole, and what it leaves out."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from vllm_conformance.core.cases import CaseId
from vllm_conformance.core.outcome_record import headline_of
from vllm_conformance.results.identity import disagreements
from vllm_conformance.results.reader import Report
from vllm_conformance.results.records import Record, Standing, standing
from vllm_conformance.results.text import counted, some_of

ENDPOINT_ONLY = "covers an endpoint only"
FIXED_UPSTREAM = "Fixed upstream, or not met on this stack"


def caveats(reports: Sequence[Report]) -> list[str]:
    """Why the reports say less than that a backend works, each as the end of a sentence."""
    found = [ENDPOINT_ONLY] if any(report.selection.get("endpoint") for report in reports) else []
    if left_out := sum(len(report.left_out) for report in reports):
        planned = counted(sum(len(report.plan) for report in reports), "case")
        found.append(f"left out {left_out:,} of {planned} to keep to a time budget")
    stand_ins = dict.fromkeys(stand_in for report in reports for stand_in in report.stand_ins)
    return found + [f"is a rehearsal with {stand_in}, which says nothing of the hardware" for stand_in in stand_ins]


def omissions(reports: Sequence[Report]) -> list[str]:
    """What a time budget left out."""
    left_out = [CaseId.parse(case_id) for report in reports for case_id in sorted(report.left_out)]
    if not left_out:
        return []
    families = Counter(case.family for case in left_out).most_common()
    reached = {case["id"].split("/")[1] for report in reports for case in report.cases}
    models = list(dict.fromkeys(case.model for case in left_out if case.model not in reached))
    stopped = [case_id for report in reports for record in report.of_type("left_out") for case_id in record["stopped"]]
    return [
        f"left out for lack of time: {', '.join(f'{count:,} of {family}' for family, count in families)}",
        *([f"no case ran on {some_of(models)}"] if models else []),
        *([f"stopped while running: {some_of(stopped)}"] if stopped else []),
    ]


def defects(report: Report) -> list[str]:
    """What keeps the report from being the whole record of one run, whatever its cases say."""
    if not report.records:
        return [f"{report.directory}: the report is {'cut short in its first line' if report.torn else 'empty'}"]
    found = []
    if report.superseded:
        found.append(f"the report is superseded: a run that was to overwrite it was started at {report.superseded}")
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
        ("planned but missing", report.missing),
        ("duplicated", [case_id for case_id, times in recorded.items() if times > 1]),
        ("not in the plan", [case_id for case_id in recorded if case_id not in planned]),
    ):
        if ids:
            found.append(f"{counted(len(ids), 'case')} {what}: {some_of(ids)}")
    return [f"{report.directory}: {defect}" for defect in found]


def build_mismatches(reports: Sequence[Report]) -> list[str]:
    """A backend's results count together only when they are evidence of the same thing."""
    seen: defaultdict[str | None, list[tuple[Report, Record]]] = defaultdict(list)
    lines = []
    for report in reports:
        for environment in report.environments:
            backend = environment.get("backend")
            found = ((earlier, disagreements(theirs, environment)) for earlier, theirs in seen[backend])
            if clash := next((pair for pair in found if pair[1]), None):
                earlier, changes = clash
                where = (
                    f"{report.directory} comes"
                    if earlier is report
                    else f"{earlier.directory} and {report.directory} come"
                )
                lines.append(f"{where} from different builds of {backend or 'the stack'}: {'; '.join(changes)}")
            seen[backend].append((report, environment))
    return list(dict.fromkeys(lines))


def stale_entries(reports: Sequence[Report]) -> list[str]:
    """An entry with a scope is stale once all of that has run, and nothing in it has failed so."""
    totals: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    sizes: dict[tuple[str, str], int] = {}
    for report in reports:
        # An entry that the run had and the gate is given again counts once.
        for key, scope in {(each["backend"], each["entry"]): each for each in report.of_type("scope")}.items():
            totals[key].update({name: scope[name] for name in ("ran", "judged", "failed")})
            sizes[key] = scope["cases"]
    return [
        f"{backend}: nothing fails in the scope of the entry {entry!r}; remove it"
        for (backend, entry), total in totals.items()
        if total["ran"] >= sizes[backend, entry] and total["judged"] and not total["failed"]
    ]


def known_causes(reports: Sequence[Report], how: Standing) -> list[str]:
    ids: defaultdict[str, list[str]] = defaultdict(list)
    for case in (case for report in reports for case in report.cases if standing(case) == how):
        ids[case.get("reason") or headline_of(case)].append(case["id"])
    return [f"{counted(len(own), 'case')}: {reason}: {some_of(own, 2)}" for reason, own in ids.items()]


def fixed_upstream(reports: Sequence[Report]) -> list[str]:
    """The faults of vLLM that the suite ships, and that cases have passed in spite of."""
    ids: defaultdict[str, list[str]] = defaultdict(list)
    for case in (case for report in reports for case in report.cases if case.get("fixed")):
        ids[case["fixed"]].append(case["id"])
    return [f"{reason}: {some_of(passed)} passed" for reason, passed in ids.items()]


def problems(reports: Sequence[Report]) -> list[str]:
    """Those of the run itself, which every shard repeats."""
    return [*dict.fromkeys(problem for report in reports for problem in report.problems), *stale_entries(reports)]


def describe(case: Record) -> str:
    line = f"{case['id']}: {case['status']}"
    if headline_of(case):
        line += f": {headline_of(case)}"
    return f"{line} ({case['problem']})" if case.get("problem") else line
