"""What changed between a baseline's reports and today's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from vllm_conformance.core.cases import FAMILIES
from vllm_conformance.gate.coverage import shortfalls
from vllm_conformance.gate.verdict import describe
from vllm_conformance.results.identity import differences, disagreements, identity_of
from vllm_conformance.results.reader import Report
from vllm_conformance.results.records import FAILURES, Record, to_json


@dataclass
class Comparison:
    regressions: list[str] = field(default_factory=list)
    vanished: list[str] = field(default_factory=list)
    turned_unsupported: list[str] = field(default_factory=list)
    left_the_profile: list[str] = field(default_factory=list)
    fixes: list[str] = field(default_factory=list)
    compared: int = 0
    build_changes: list[str] = field(default_factory=list)


def compare(baseline: Sequence[Report], reports: Sequence[Report]) -> Comparison:
    comparison = Comparison(build_changes=_build_changes(baseline, reports))
    current = {case["id"]: case for report in reports for case in report.cases}
    earlier = {case["id"]: case for report in baseline for case in report.cases}
    comparison.compared = len(current.keys() & earlier.keys())
    left_out = {case_id for report in reports for case_id in report.left_out}
    # A mode that is gone altogether was taken out of the declaration, and not out of the profile.
    replanned = dict.fromkeys(map(_mode_of, current), 0) if _is_replanned(baseline, reports) else {}
    # Nor does a release of the suite take away all the checks in a vendor's file.
    families = {*FAMILIES, *(case["family"] for case in current.values())}
    for case_id, old in earlier.items():
        case, was = current.get(case_id), old["status"]
        if case is None and _mode_of(case_id) in replanned and old["family"] in families:
            replanned[_mode_of(case_id)] += 1
        elif case is None:
            comparison.vanished += [] if case_id in left_out else [f"{case_id} (was {was})"]
        elif case["status"] == "unsupported" and was in ("pass", "unsupported") and old.get("culprits"):
            # The rest of such a case is still proved, so what counts is whether more is refused than before.
            if not {*old["culprits"]} >= {*(case.get("culprits") or [""])}:
                comparison.turned_unsupported.append(f"{describe(case)} (only {', '.join(old['culprits'])} before)")
        elif case["status"] == was:
            continue
        elif case["status"] == "unsupported":
            comparison.turned_unsupported.append(f"{describe(case)} (was {was})")
        elif was == "pass":
            # Listing it as a known failure does not undo the regression.
            comparison.regressions.append(f"{describe(case)} (was pass)")
        elif case["status"] == "pass" and was in (*FAILURES, "error"):
            comparison.fixes.append(f"{case_id} (was {was})")
    if gone := sum(replanned.values()):
        comparison.left_the_profile.append(
            f"{gone:,} of the baseline's cases, which another release of the suite planned"
        )
    return comparison


def _mode_of(case_id: str) -> tuple[str, str]:
    backend, _, mode, *_ = case_id.split("/")
    return backend, mode


def _is_replanned(baseline: Sequence[Report], reports: Sequence[Report]) -> bool:
    """The same was asked of another release of the suite, whose profiles may hold other cases."""

    def asked(side: Sequence[Report]) -> set[str]:
        names = ("profile", "models", "modes", "dtypes", "checks", "filter")
        return {to_json([report.selection.get(name) or None for name in names]) for report in side}

    def suites(side: Sequence[Report]) -> set[object]:
        return {identity_of(each).get("suite code") for report in side for each in report.environments}

    has_selectors = any(
        each.selection.get(name) for each in reports for name in ("models", "modes", "dtypes", "checks")
    )
    is_as_asked = asked(baseline) == asked(reports) and (has_selectors or not shortfalls(reports))
    return is_as_asked and suites(baseline).isdisjoint(suites(reports))


def builds(reports: Sequence[Report]) -> dict[str, Record]:
    environments = (each for report in reports for each in report.environments)
    return {each["backend"]: each["build"] for each in environments if each.get("backend")}


def described(baseline: Sequence[Report]) -> str:
    environments = (each for report in baseline for each in report.environments if each.get("backend"))
    stacks = dict.fromkeys(f"vLLM {each['build'].get('vllm')} on {each.get('device')}" for each in environments)
    seeds = dict.fromkeys(str(report.selection.get("seed")) for report in baseline)
    return (
        f"{' and '.join(stacks)}, seed {' and '.join(seeds)}, run on {min(report.started for report in baseline)[:10]}"
    )


def _build_changes(baseline: Sequence[Report], reports: Sequence[Report]) -> list[str]:
    earlier, now = (
        {each["backend"]: (report, each) for report in side for each in report.environments if each.get("backend")}
        for side in (baseline, reports)
    )
    lines = []
    for backend in now.keys() & earlier.keys():
        (report, environment), (old_report, old) = now[backend], earlier[backend]
        if not (environment.get("identity") and old.get("identity")):
            environment, old = (each | {"identity": None} for each in (environment, old))
        chosen = ({name: each.selection.get(name) for name in ("seed", "profile")} for each in (report, old_report))
        changes = [*disagreements(environment, old), *differences(*chosen)]
        lines += [f"{backend}: {change} in the baseline" for change in changes]
    return sorted(lines)
