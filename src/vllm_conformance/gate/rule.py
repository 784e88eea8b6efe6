"""The two verdicts on a set of reports, and the reasons behind them."""

from __future__ import annotations

from collections.abc import Sequence

from vllm_conformance.gate.baseline import builds, compare
from vllm_conformance.gate.conformance import conformance, not_proved
from vllm_conformance.gate.coverage import (
    RequiredCases,
    missing_shards,
    refusals,
    revisions_run,
    shortfalls,
)
from vllm_conformance.gate.verdict import caveats, surprises
from vllm_conformance.results.reader import Report
from vllm_conformance.results.records import to_json
from vllm_conformance.results.ruling import Answer, Ruling, Section


def rule(
    reports: Sequence[Report],
    baseline: Sequence[Report] = (),
    required: RequiredCases | None = None,
    profile: str | None = None,
    *,
    some_shards: bool = False,
) -> Ruling:
    """`some_shards` is for looking at part of a run: the absence of the rest is then no failure."""
    refused = refusals(reports)
    absent_shards = missing_shards(reports)
    scope = "not held to a profile"
    if required is not None:
        refused += shortfalls(reports, profile or "required", required)
        revisions = " and ".join(map(str, sorted(set(revisions_run(reports).values()) or [1])))
        scope = f"held to the whole {profile or 'required'} profile at revision {revisions}"
    if not some_shards:
        refused += absent_shards
    elif absent_shards:
        shards = sorted(report.shard for report in reports if report.shard)
        scope = f"of shard {', '.join(f'{number}/{total}' for number, total in shards)} only, {scope}"

    unexpected = surprises(reports)
    sections = [
        Section("Refused", refused, fails=True),
        Section("Unexpected", unexpected, fails=True),
        *_against_baseline(baseline, reports),
        Section("Not proved", not_proved(reports), fails=False),
        Section("Notes", [*_differing_releases(reports), *_argument_notes(reports)], fails=False),
    ]
    sections = [section for section in sections if section.lines]
    return Ruling(
        sections, _no_regression(sections, bool(baseline), reports), conformance(reports, bool(refused), scope)
    )


def _no_regression(sections: Sequence[Section], has_baseline: bool, reports: Sequence[Report]) -> Answer:
    scope = "".join(f"; this {caveat}" for caveat in caveats(reports))
    if failed := [section.title for section in sections if section.fails]:
        return Answer(False, "No regression: does not hold", f"see {', '.join(failed)}{scope}")
    compared = "nothing lost against the baseline" if has_baseline else "no baseline given"
    return Answer(True, "No regression: holds", f"nothing unexpected, {compared}{scope}")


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


def _argument_notes(reports: Sequence[Report]) -> list[str]:
    lines = [
        f"engine arguments: {to_json(given)}" for report in reports if (given := report.selection.get("arguments"))
    ]
    lines += [note for report in reports for plan in report.of_type("plan") for note in plan.get("notes") or ()]
    return list(dict.fromkeys(lines))
