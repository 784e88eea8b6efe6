"""What changed between a baseline's reports and today's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from vllm_conformance.gate.verdict import describe, differences
from vllm_conformance.results.reader import Report
from vllm_conformance.results.records import FAILURES, Record

# A time is listed only past both the ratio and its floor, below which shared machines differ anyway.
SLOWER_RATIO = 1.5
BOOT_FLOOR_SECONDS = 2.0
STEP_FLOOR_SECONDS = 0.005


@dataclass
class Comparison:
    regressions: list[str] = field(default_factory=list)
    vanished: list[str] = field(default_factory=list)
    turned_unsupported: list[str] = field(default_factory=list)
    fixes: list[str] = field(default_factory=list)
    slower: list[str] = field(default_factory=list)
    build_changes: list[str] = field(default_factory=list)


def compare(baseline: Sequence[Report], reports: Sequence[Report]) -> Comparison:
    comparison = Comparison(slower=_slower(baseline, reports), build_changes=_build_changes(baseline, reports))
    current = {case["id"]: case for report in reports for case in report.cases}
    earlier = {case["id"]: case["status"] for report in baseline for case in report.cases}
    for case_id, was in earlier.items():
        case = current.get(case_id)
        if case is None:
            comparison.vanished.append(f"{case_id} (was {was})")
        elif case["status"] == was:
            continue
        elif case["status"] == "unsupported":
            comparison.turned_unsupported.append(f"{describe(case)} (was {was})")
        elif was == "pass":
            # Listing it as a known failure does not undo the regression.
            comparison.regressions.append(f"{describe(case)} (was pass)")
        elif case["status"] == "pass" and was in (*FAILURES, "error"):
            comparison.fixes.append(f"{case_id} (was {was})")
    return comparison


def builds(reports: Sequence[Report]) -> dict[str, Record]:
    environments = (each for report in reports for each in report.environments)
    return {each["backend"]: each["build"] for each in environments if each.get("backend")}


def _build_changes(baseline: Sequence[Report], reports: Sequence[Report]) -> list[str]:
    earlier = builds(baseline)
    return [
        f"{backend}: {change} in the baseline"
        for backend, build in builds(reports).items()
        for change in differences(build, earlier.get(backend, build))
    ]


def _slower(baseline: Sequence[Report], reports: Sequence[Report]) -> list[str]:
    earlier = _longest_times(baseline)
    lines = []
    for (engine, what), seconds in _longest_times(reports).items():
        was = earlier.get((engine, what))
        floor = BOOT_FLOOR_SECONDS if what == "boot" else STEP_FLOOR_SECONDS
        if was and seconds >= was * SLOWER_RATIO and seconds - was >= floor:
            lines.append(f"{engine}: {what} {seconds:.4g} s, was {was:.4g} s ({seconds / was:.1f}x)")
    return lines


def _longest_times(reports: Sequence[Report]) -> dict[tuple[str, str], float]:
    longest: dict[tuple[str, str], float] = {}
    for cell in (cell for report in reports for cell in report.cells):
        setup = cell.get("setup") or "plain"
        engine = cell["cell"] if setup == "plain" else f"{cell['cell']} ({setup})"
        for what, seconds in _times(cell):
            longest[engine, what] = max(seconds or 0, longest.get((engine, what), 0))
    return longest


def _times(cell: Record) -> Iterator[tuple[str, float | None]]:
    yield "boot", cell.get("boot_seconds")
    for traffic, times in (cell.get("steps") or {}).items():
        for measure in ("median", "worst"):
            yield f"{measure} {traffic} step", times.get(measure)
