"""The two verdicts on a set of reports, and the reasons behind them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from vllm_conformance.gate.baseline import builds, compare
from vllm_conformance.gate.coverage import cases_by_backend, missing_shards, refusals, shortfalls
from vllm_conformance.gate.verdict import surprises
from vllm_conformance.results.reader import Report
from vllm_conformance.results.records import standing
from vllm_conformance.results.ruling import Answer, Ruling, Section
from vllm_conformance.results.text import counted


def rule(
    reports: Sequence[Report],
    baseline: Sequence[Report] = (),
    required: Callable[[str], Sequence[str]] | None = None,
    profile: str | None = None,
    *,
    some_shards: bool = False,
) -> Ruling:
    """`some_shards` is for looking at part of a run: the absence of the rest is then no failure."""
    refused = refusals(reports)
    absent_shards = missing_shards(reports)
    scope = counted(sum(len(report.cases) for report in reports), "case")
    if not some_shards:
        refused += absent_shards
    elif absent_shards:
        shards = sorted(report.shard for report in reports if report.shard)
        scope += f" of shard {', '.join(f'{number}/{total}' for number, total in shards)} only"
    if required is not None:
        refused += shortfalls(reports, profile or "required", required)
        scope += f", the whole {profile or 'required'} profile"
    else:
        scope += ", not held to a profile"

    unexpected = surprises(reports)
    sections = [
        Section("Refused", refused, fails=True),
        Section("Unexpected", unexpected, fails=True),
        *_against_baseline(baseline, reports),
        Section("Notes", _differing_releases(reports), fails=False),
    ]
    sections = [section for section in sections if section.lines]
    return Ruling(sections, _no_regression(sections, bool(baseline)), _conformant(reports, refused, scope))


def _no_regression(sections: Sequence[Section], has_baseline: bool) -> Answer:
    if failed := [section.title for section in sections if section.fails]:
        return Answer(False, "No regression: does not hold", f"see {', '.join(failed)}")
    compared = "nothing lost against the baseline" if has_baseline else "no baseline given"
    return Answer(True, "No regression: holds", f"nothing unexpected, {compared}")


def _conformant(reports: Sequence[Report], refused: list[str], scope: str) -> Answer:
    if refused:
        return Answer(False, "Conformant: no", "the reports were refused")
    objections = {}
    for backend, cases in cases_by_backend(reports).items():
        standings = [standing(case) for case in cases]
        nouns = {
            "unexpected result": standings.count("unexpected"),
            "known failure": standings.count("known"),
        }
        objections[backend] = " and ".join(counted(number, noun) for noun, number in nouns.items() if number)
    if any(objections.values()):
        each = (f"{name} has {why}" if why else f"{name} conforms" for name, why in objections.items())
        return Answer(False, "Conformant: no", "; ".join(each))
    if any(report.problems for report in reports):
        return Answer(False, "Conformant: no", "the run reported problems")
    return Answer(True, "Conformant: yes", scope)


def _against_baseline(baseline: Sequence[Report], reports: Sequence[Report]) -> list[Section]:
    if not baseline:
        return []
    comparison = compare(baseline, reports)
    return [
        # What a baseline lacks cannot be seen to regress.
        Section("Baseline refused", [*refusals(baseline), *missing_shards(baseline)], fails=True),
        Section("Regressions", comparison.regressions, fails=True),
        Section("Vanished", comparison.vanished, fails=True),
        Section("Turned unsupported", comparison.turned_unsupported, fails=True),
        Section("Fixes", comparison.fixes, fails=False),
        Section("Slower", comparison.slower, fails=False),
        Section("Build changes", comparison.build_changes, fails=False),
    ]


def _differing_releases(reports: Sequence[Report]) -> list[str]:
    releases = {name: str(build.get("vllm")).partition("+")[0] for name, build in builds(reports).items()}
    if len(set(releases.values())) < 2:
        return []
    each = ", ".join(f"{name} {release}" for name, release in sorted(releases.items()))
    return [f"the backends ran different vLLM releases: {each}"]
