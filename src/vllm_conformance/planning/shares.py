"""Divides cases among shards or workers, so that they finish together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from vllm_conformance.core.cases import FOCUSED_FAMILIES, CaseId
from vllm_conformance.planning.discovery import all_requirements
from vllm_conformance.planning.durations import Durations
from vllm_conformance.planning.features import PLAIN


def parcels(cases: Sequence[CaseId], count: int, durations: Durations) -> list[list[CaseId]]:
    """What goes to one of `count` takers as a whole, the longest first.

    That is a model with all its modes. One that is longer than a fair share gives up its deployments and servers.
    """
    groups: defaultdict[str, list[CaseId]] = defaultdict(list)
    for case in cases:
        groups[case.group].append(case)
    lengths = {name: sum(durations.in_turn(group)) for name, group in groups.items()}
    fair = sum(lengths.values()) / count
    parts: defaultdict[tuple[str, str], list[CaseId]] = defaultdict(list)
    for case in cases:
        parts[case.group, _separable_as(case) if lengths[case.group] > fair else ""].append(case)
    return sorted(parts.values(), key=lambda part: (-sum(durations.in_turn(part)), part[0]))


def _separable_as(case: CaseId) -> str:
    requirement = all_requirements()[case.requirement]
    has_own_engine = requirement.setup != PLAIN and (requirement.cells or case.family in FOCUSED_FAMILIES)
    return requirement.setup.name if has_own_engine else ""


def shard(cases: Sequence[CaseId], index: int, count: int, durations: Durations) -> set[CaseId]:
    """Each parcel goes to the shard that has least so far. `index` counts from 1."""
    everything = parcels(cases, count, durations)
    lengths, own = [0.0] * min(count, len(everything)), set()
    for parcel in everything:
        shortest = lengths.index(min(lengths))
        lengths[shortest] += sum(durations.in_turn(parcel))
        own |= set(parcel) if shortest == index - 1 else set()
    return own
