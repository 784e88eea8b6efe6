"""Divides cases among shards or workers so that they finish together, and orders them for a time budget."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from vllm_conformance.core.cases import CaseId
from vllm_conformance.planning.cases import Case, EngineId
from vllm_conformance.planning.durations import Durations
from vllm_conformance.planning.features import PLAIN


def parcels(cases: Sequence[Case], count: int, durations: Durations) -> list[list[Case]]:
    """What goes to one of `count` takers as a whole, the longest first.

    That is a model with all its modes. One that is longer than half a fair share keeps only its plain engines together.
    """
    groups: defaultdict[str, list[Case]] = defaultdict(list)
    for case in cases:
        groups[case.id.group].append(case)
    lengths = {name: sum(durations.in_turn(group)) for name, group in groups.items()}
    fair = sum(lengths.values()) / count
    parts: defaultdict[tuple[str, str], list[Case]] = defaultdict(list)
    for case in cases:
        is_apart = case.setup != PLAIN and count > 1 and lengths[case.id.group] > fair / 2
        parts[case.id.group, str(case.engine) if is_apart else ""].append(case)
    return sorted(parts.values(), key=lambda part: (-sum(durations.in_turn(part)), part[0].id))


def shard(cases: Sequence[Case], index: int, count: int, durations: Durations) -> set[Case]:
    """Each parcel goes to the shard that has least so far. `index` counts from 1."""
    everything = parcels(cases, count, durations)
    lengths, own = [0.0] * min(count, len(everything)), set()
    for parcel in everything:
        shortest = lengths.index(min(lengths))
        lengths[shortest] += sum(durations.in_turn(parcel))
        own |= set(parcel) if shortest == index - 1 else set()
    return own


def widest_first(cases: Sequence[Case], failed: Collection[CaseId], durations: Durations) -> list[list[Case]]:
    """Each engine's cases. Those with an earlier failure lead, then whichever asks most that is new for its time."""
    engines: defaultdict[EngineId, list[Case]] = defaultdict(list)
    for case in cases:
        engines[case.engine].append(case)
    seconds = {engine: sum(durations.in_turn(own)) for engine, own in engines.items()}
    new = {engine: {name for case in own for name in _asked_by(case)} for engine, own in engines.items()}
    urgent = {case.engine for case in cases if case.id in failed}
    ordered = []
    while new:
        best = max(new, key=lambda engine: (engine in urgent, len(new[engine]) / seconds[engine]))
        asked = new.pop(best)
        new = {engine: names - asked for engine, names in new.items()}
        ordered.append(engines[best])
    return ordered


def _asked_by(case: Case) -> tuple[str, ...]:
    return f"{case.requirement.id} in {case.mode.name}", case.model.name
