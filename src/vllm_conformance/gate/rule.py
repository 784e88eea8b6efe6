"""The one rule by which `run` and `gate` judge a set of reports."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from vllm_conformance.causes.grouping import causes_in
from vllm_conformance.gate import served
from vllm_conformance.gate.baseline import Comparison, builds, compare, described
from vllm_conformance.gate.conformance import conformance
from vllm_conformance.gate.coverage import (
    missing_shards,
    refusals,
    shortfalls,
)
from vllm_conformance.gate.headline import BASELINE_REFUSED, REFUSED, headline
from vllm_conformance.gate.losses import Loss, described_losses, losses
from vllm_conformance.gate.proof import (
    UNDECLARED,
    missing_proof,
    modes_not_run,
    never_together,
    not_proved,
    undeclared,
    unjudged,
    unserved,
)
from vllm_conformance.gate.tolerating import tolerate
from vllm_conformance.gate.verdict import FIXED_UPSTREAM, caveats, fixed_upstream, known_causes, omissions, problems
from vllm_conformance.results.reader import Report
from vllm_conformance.results.records import to_json
from vllm_conformance.results.ruling import Ruling, Section
from vllm_conformance.results.text import counted, some_of

_MOST_LISTED = 200


def rule(
    reports: Sequence[Report],
    baseline: Sequence[Report] = (),
    profile: str | None = None,
    *,
    some_shards: bool = False,
    accepts: Callable[[Loss], bool] = lambda loss: False,
    only_regressions: bool = False,
) -> Ruling:
    """`some_shards` is for looking at part of a run: the absence of the rest is then no failure."""
    refused = refusals(reports)
    absent_shards = missing_shards(reports)
    narrowed = shortfalls(reports, profile)
    profiles = " and ".join(sorted({report.selection.get("profile", "standard") for report in reports}))
    scope = "not held to a profile" if narrowed else f"held to the whole {profile or profiles} profile"
    if profile:
        refused += [f"the evidence {shortfall}" for shortfall in narrowed]
        hurried = (report.directory for report in reports if report.selection.get("time_budget"))
        refused += [f"{directory}: a run with a time budget satisfies no profile" for directory in hurried]
    if not some_shards:
        refused += absent_shards
    elif absent_shards:
        shards = sorted(report.shard for report in reports if report.shard)
        scope = f"of shard {', '.join(f'{number}/{total}' for number, total in shards)} only, {scope}"

    conformant = conformance(reports, bool(refused), scope, narrowed)
    # What the baseline could not prove either, and what was wrong with its known failures too.
    old = {*missing_proof(baseline), *problems(baseline)} if only_regressions else set()
    if only_regressions:
        tolerate(baseline, reports)
    comparison, lost = compare(baseline, reports) if baseline else None, losses(baseline, reports)
    left_out = [*unjudged(reports, named=False), *unserved(reports), *modes_not_run(reports)]
    left_out += [*omissions(reports), *never_together(reports)]
    sections = [
        Section(REFUSED, refused, fails=True),
        Section("Problems", problems(reports), fails=True),
        *(_against_baseline(baseline, reports, comparison) if comparison else ()),
        Section("Lost", described_losses([loss for loss in lost if not accepts(loss)]), fails=True),
        Section("Lost, and accepted", described_losses([loss for loss in lost if accepts(loss)]), fails=False),
        Section("Known failures", known_causes(reports, "known"), fails=False),
        Section("Known faults of vLLM", known_causes(reports, "upstream"), fails=False),
        Section(FIXED_UPSTREAM, fixed_upstream(reports), fails=False),
        Section(UNDECLARED, undeclared(reports), fails=False),
        Section("Left out", left_out, fails=False),
        Section("Not proved", not_proved(reports), fails=False, is_detail=True),
        Section("Your own checks", [*served.added_checks(reports)], fails=False),
        Section("What served", [*served.implementations(reports), *served.libraries(reports)], fails=False),
        Section("What the suite set", [*served.settings(reports)], fails=False, is_detail=True),
        Section("Notes", _notes(reports, baseline, comparison), fails=False, is_detail=True),
        Section("Conformance", [conformant], fails=False, is_detail=True),
    ]
    sections = [_shortened(section, old) for section in sections if {*section.lines} - old]
    sections.sort(key=lambda section: not section.fails)
    causes = causes_in(reports)
    limits = [*caveats(reports), *narrowed] or ([scope] if absent_shards else [])
    verdict = headline(reports, causes, sections, limits, profile or profiles, bool(baseline), only_regressions)
    return Ruling(verdict, causes, sections)


def _shortened(section: Section, without: set[str]) -> Section:
    lines = [line for line in section.lines if line not in without]
    more = [f"and {len(lines) - _MOST_LISTED:,} more"] if len(lines) > _MOST_LISTED else []
    return replace(section, lines=lines[:_MOST_LISTED] + more)


def _notes(reports: Sequence[Report], baseline: Sequence[Report], comparison: Comparison | None) -> list[str]:
    total = counted(sum(len(report.cases) for report in reports), "case")
    return [
        *(
            [f"{comparison.compared:,} of {total} compared with the baseline of {described(baseline)}"]
            if comparison
            else []
        ),
        *_dates(reports),
        *_differing_releases(reports),
        *_argument_notes(reports),
        *_of_format_1([*reports, *baseline]),
    ]


def _against_baseline(baseline: Sequence[Report], reports: Sequence[Report], comparison: Comparison) -> list[Section]:
    judged = {report.fingerprint: report.directory for report in reports}
    itself = [
        f"{each.directory} is the same run as {judged[each.fingerprint]}, and a report is no baseline for itself"
        for each in baseline
        if each.fingerprint in judged
    ]
    return [
        # What a baseline lacks cannot be seen to regress.
        Section(BASELINE_REFUSED, [*itself, *refusals(baseline), *missing_shards(baseline)], fails=True),
        Section("Regressions", comparison.regressions, fails=True),
        Section("Vanished", comparison.vanished, fails=True),
        Section("Turned unsupported", comparison.turned_unsupported, fails=True),
        Section("No longer in the profile", comparison.left_the_profile, fails=False),
        Section("Fixes", comparison.fixes, fails=False),
        Section("Build changes", comparison.build_changes, fails=False),
    ]


def _dates(reports: Sequence[Report]) -> list[str]:
    starts = sorted({report.started.replace("T", " ").replace("+00:00", " UTC") for report in reports} - {""})
    return [f"started at {' to '.join(dict.fromkeys([starts[0], starts[-1]]))}"] if starts else []


def _of_format_1(reports: Sequence[Report]) -> list[str]:
    old = [str(report.directory) for report in reports if report.format == 1]
    unknown = "which code of the suite, which content of its models, which switches or which known failures it ran with"
    return [f"{some_of(old)}: a report of format 1 cannot say {unknown}"] if old else []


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
