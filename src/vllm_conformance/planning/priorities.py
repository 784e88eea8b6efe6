"""Orders cases so that a run which is cut short has found as much as it could."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate
from pathlib import PurePosixPath

from vllm_conformance.core.documents import tomllib
from vllm_conformance.core.paths import FIXTURES
from vllm_conformance.planning.durations import Durations, EngineId, engine_of
from vllm_conformance.planning.hindsight import Hindsight
from vllm_conformance.planning.plan import Case

CATCHES, SUSPECTS = FIXTURES / "catches.toml", FIXTURES / "suspects.toml"
# In faults, what a requirement is worth that has caught none yet. Its first case is worth as much again.
UNTRIED = 0.3
# How many times likelier a fault is in code that has changed than in all the rest.
ODDS_OF_CHANGE = 4

Worth = dict[Case, float]


@cache
def shipped_catches() -> dict[str, float]:
    return tomllib.loads(CATCHES.read_text(encoding="utf-8"))


def likeliest_first(
    cases: Sequence[Case], hindsight: Hindsight, changed: Sequence[str], catches: Mapping[str, float]
) -> list[Case]:
    """`catches` counts faults by MODEL/MODE/REQUIREMENT, and `changed` names source files."""
    worth = _with_suspicion(_by_catches(cases, catches), changed)
    everything = sum(worth.values())
    engines: defaultdict[EngineId, Worth] = defaultdict(dict)
    for case in cases:
        engines[engine_of(case.id)][case] = worth[case] + (1000 * everything if case.id in hindsight.failed else 0)
    visits = [visit for own in engines.values() for visit in _visits(own, hindsight.durations)]
    return [case for _, visit in sorted(visits, key=lambda visit: -visit[0]) for case in visit]


def _by_catches(cases: Sequence[Case], catches: Mapping[str, float]) -> Worth:
    """A fault counts for the case that caught it, and again for its requirement on any model."""
    of_requirement: defaultdict[str, float] = defaultdict(lambda: UNTRIED)
    for name, count in catches.items():
        of_requirement[name.rpartition("/")[2]] += count
    sizes = Counter(case.requirement.id for case in cases)
    firsts = {case.requirement.id: case for case in reversed(cases)}
    worth = {}
    for case in cases:
        name, backend = case.requirement.id, case.backend
        mode = {backend.default_mode: "compile", backend.baseline: "eager"}.get(case.mode.name, case.mode.name)
        own = catches.get(f"{case.model.name}/{mode}/{name}", 0) + (UNTRIED if firsts[name] is case else 0)
        worth[case] = own + of_requirement[name] / sizes[name]
    return worth


def _with_suspicion(worth: Worth, changed: Sequence[str]) -> Worth:
    """Each changed file has an equal part of the suspicion, which it spreads over the cases that it points to."""
    names = {case: _names_of(case) for case in worth}
    known = set().union(*names.values())
    raised, each = dict(worth), ODDS_OF_CHANGE * sum(worth.values()) / max(1, len(changed))
    for pointers, files in Counter(frozenset(known.intersection(_pointers(file))) for file in changed).items():
        suspects = [case for case in worth if pointers & names[case]] or list(worth)
        share = each * files / sum(worth[case] for case in suspects)
        for case in suspects:
            raised[case] += share * worth[case]
    return raised


def _names_of(case: Case) -> set[str]:
    model_type = case.model.recipe.model_type if case.model.recipe else ""
    return {case.requirement.family, case.requirement.id, model_type.removesuffix("_text")} - {""}


@cache
def _suspects() -> dict[str, list[str]]:
    return tomllib.loads(SUSPECTS.read_text(encoding="utf-8"))


def _pointers(file: str) -> list[str]:
    path = PurePosixPath(file)
    if "models" in path.parts:
        return [path.stem, path.parent.name]
    # Without the package's own name, which every file of a plugin has.
    inside = "/".join(path.parts[1:])
    return [name for pattern, names in _suspects().items() if re.search(pattern, inside) for name in names]


def _visits(worth: Worth, durations: Durations) -> Iterator[tuple[float, list[Case]]]:
    """One engine's cases in turns, each with its worth a second. A turn pays for a boot, so there are few."""
    left = sorted(worth, key=lambda case: -worth[case] / durations.of_case(case.id))
    ceiling = float("inf")
    while left:
        gains = accumulate(worth[case] for case in left)
        costs = accumulate((durations.of_case(case.id) for case in left), initial=durations.of_boot(left[0].id))
        next(costs)
        rate, size = max((gain / cost, size) for size, (gain, cost) in enumerate(zip(gains, costs, strict=True), 1))
        ceiling, taken = min(ceiling, rate), set(left[:size])
        yield ceiling, [case for case in worth if case in taken]
        left = left[size:]
