"""Whether a set of reports is the whole of what was planned, once, from one build a backend."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

from vllm_conformance.core.cases import PROFILES
from vllm_conformance.gate.devices import MARK
from vllm_conformance.gate.proof import cases_by_backend, missing_proof, proves_something
from vllm_conformance.gate.verdict import build_mismatches, defects
from vllm_conformance.results.identity import differences
from vllm_conformance.results.older import share_of_profile
from vllm_conformance.results.reader import Report, backend_of
from vllm_conformance.results.records import to_json
from vllm_conformance.results.text import counted, some_of

_MOST_SHARDS_NAMED = 20


def refusals(reports: Sequence[Report]) -> list[str]:
    """Why these reports cannot be read as one result. Missing shards are asked about apart."""
    lines = [defect for report in reports for defect in defects(report)]
    lines += [
        f"{report.directory}: the report does not say which build of {backend} it tested"
        for report in reports
        for backend, cases in cases_by_backend([report]).items()
        if backend not in _active_backends(report) and proves_something(cases)
    ]
    lines += [
        f"{report.directory}: the report is empty: it plans no case"
        for report in reports
        if report.ended and not report.plan and not report.shard
    ]
    # By backend and not by report: with more shards than models, a shard rightly gets no case.
    unproved = missing_proof(reports, is_part=bool(missing_shards(reports)))
    return [*lines, *_overlaps(reports), *build_mismatches(reports), *unproved]


def missing_shards(reports: Sequence[Report]) -> list[str]:
    runs = list(_sharded_runs(reports))
    incomplete = [(total, run) for total, run in runs if len(_shard_numbers(run)) < total]
    lines = []
    for total, run in incomplete:
        present = _shard_numbers(run)
        absent = (f"{number}/{total}" for number in range(1, total + 1) if number not in present)
        named = list(islice(absent, _MOST_SHARDS_NAMED))
        unnamed = total - len(present) - len(named)
        line = f"missing shard {', '.join(named)}{f' and {unnamed:,} more' if unnamed else ''}"
        line += f" of the run in {some_of([str(report.directory) for report in run])}"
        for other_total, (other, *_) in incomplete:
            changes = differences({**run[0].selection, "shards": total}, {**other.selection, "shards": other_total})
            if devices := [name for name in _active_backends(other) - _active_backends(run[0]) if MARK in name]:
                changes.append(f"it ran on {devices[0].partition(MARK)[2]}")
            if changes:
                line += f"; {other.directory} belongs to another run ({'; '.join(changes)})"
                break
        lines.append(line)
    return lines


def shortfalls(reports: Sequence[Report], required: str | None = None) -> list[str]:
    """How each backend's cases fall short of a whole profile: the required one, a larger one, or else their own."""
    runs: defaultdict[tuple[str, str], list[Report]] = defaultdict(list)
    for report in reports:
        for backend in dict.fromkeys(map(backend_of, report.plan)):
            runs[backend, report.selection.get("profile", "standard")].append(report)
    lines, enough = {}, PROFILES[PROFILES.index(required) :] if required else PROFILES
    for (backend, profile), own in runs.items():
        planned, size = _share_of_profile(backend, profile, own)
        if profile not in enough:
            lines[backend, profile] = f"is of the {profile} profile on {backend}, and not of {required}"
        elif not size:
            lines[backend, profile] = f"is of only a part of the {profile} profile on {backend}"
        elif planned < size:
            lines[backend, profile] = f"covers {planned:,} of the {size:,} cases of the {profile} profile on {backend}"
    whole = {backend for backend, _ in runs.keys() - lines.keys()}
    return [line for (backend, _), line in lines.items() if backend not in whole]


def _share_of_profile(backend: str, profile: str, reports: Sequence[Report]) -> tuple[int, int]:
    name, plans = backend.partition(MARK)[0], [plan for report in reports for plan in report.of_type("plan")]
    planned = {each.partition("/")[2] for report in reports for each in report.plan if backend_of(each) == backend}
    if not (size := (plans[0].get("profile_sizes") or {}).get(name)):
        return share_of_profile(name, profile, planned, plans)
    beyond = (each for plan in plans for each in plan.get("beyond_profile", ()) if backend_of(each) == name)
    return len(planned - {each.partition("/")[2] for each in beyond}), size


def _overlaps(reports: Sequence[Report]) -> list[str]:
    owners: dict[str, int] = {}
    shared: defaultdict[tuple[int, int], list[str]] = defaultdict(list)
    for position, report in enumerate(reports):
        for case_id in report.plan:
            if (owner := owners.setdefault(case_id, position)) != position:
                shared[owner, position].append(case_id)
    return [
        f"{reports[later].directory} duplicates {counted(len(ids), 'case')} "
        f"of {reports[earlier].directory}: {some_of(ids)}"
        for (earlier, later), ids in shared.items()
    ]


def _sharded_runs(reports: Sequence[Report]) -> Iterator[tuple[int, list[Report]]]:
    alike: defaultdict[tuple[int, str], list[Report]] = defaultdict(list)
    for report in reports:
        if report.shard:
            alike[report.shard[1], to_json(sorted(report.selection.items()))].append(report)
    for (total, _), shards in alike.items():
        # The same command on two kinds of hardware makes two runs with one selection.
        stacks = [_active_backends(shard) for shard in shards]
        by_device = any(MARK in name for own in stacks for name in own)
        if (shards[0].selection.get("backends") and not by_device) or not any(stacks):
            yield total, shards
            continue
        for backend in sorted(set().union(*stacks)):
            yield total, [each for each, own in zip(shards, stacks, strict=True) if backend in own or not own]


def _active_backends(report: Report) -> set[str]:
    return {each["backend"] for each in report.environments if each.get("backend")}


def _shard_numbers(run: Sequence[Report]) -> set[int]:
    return {report.shard[0] for report in run if report.shard}
