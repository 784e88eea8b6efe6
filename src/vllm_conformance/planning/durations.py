"""How long a case and a boot are expected to take, from the times of an earlier run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from statistics import fmean
from typing import Protocol

from vllm_conformance.core.cases import CaseId
from vllm_conformance.core.documents import tomllib
from vllm_conformance.core.paths import FIXTURES
from vllm_conformance.planning.cases import EngineId

FILE = FIXTURES / "durations.toml"
# For work that no run has timed.
USUAL_BOOT_SECONDS, USUAL_CASE_SECONDS = 10.0, 1.0
SHORTEST_SECONDS = 0.01


class Timed(Protocol):
    @property
    def id(self) -> CaseId: ...
    @property
    def engine(self) -> EngineId: ...


def _work(mode: str, what: str) -> str:
    """All modes that compile count as one, so that one backend's times can guide another's."""
    return f"{'eager' if mode.partition('+')[0] == 'eager' else 'compiled'} {what}"


def _boot(case: Timed) -> str:
    return _work(case.engine.cell.split("/")[2], f"boot {case.engine.setup}")


def _check(case: Timed) -> str:
    return _work(case.id.mode, case.id.requirement)


@dataclass(frozen=True)
class Durations:
    """A piece of work takes its usual seconds, times its model's factor."""

    seconds: Mapping[str, float]
    models: Mapping[str, float]

    def of_case(self, case: Timed) -> float:
        return self._of(_check(case), case.id.model, USUAL_CASE_SECONDS)

    def of_boot(self, case: Timed) -> float:
        return self._of(_boot(case), case.id.model, USUAL_BOOT_SECONDS)

    def _of(self, work: str, model: str, usual: float) -> float:
        return max(SHORTEST_SECONDS, self.seconds.get(work, usual) * self.models.get(model, self._usual_factor))

    @cached_property
    def _usual_factor(self) -> float:
        return fmean(self.models.values() or [1.0])

    def in_turn(self, cases: Iterable[Timed]) -> Iterator[float]:
        """Each case's seconds, with the boot that it needs if they run in this order."""
        running = None
        for case in cases:
            yield self.of_case(case) + (0 if case.engine == running else self.of_boot(case))
            running = case.engine

    def fitted(self, cases: Iterable[tuple[Timed, float]], boots: Mapping[EngineId, float]) -> Durations:
        """To a run's times, in which an engine's first case includes its boot. What it lacks stays as it is."""
        timed, booted = [], set()
        for case, seconds in cases:
            if (engine := case.engine) not in booted:
                booted.add(engine)
                timed.append((_boot(case), case.id.model, boot := min(seconds, boots.get(engine, 0))))
                seconds -= boot
            timed.append((_check(case), case.id.model, seconds))
        # The factors come last, so that each model's total is exactly what it took.
        usual = _ratios((work, seconds, self.models.get(model, 1)) for work, model, seconds in timed)
        factors = _ratios((model, seconds, usual[work]) for work, model, seconds in timed)
        return Durations({**self.seconds, **usual}, {**self.models, **factors})


def _ratios(rows: Iterable[tuple[str, float, float]]) -> dict[str, float]:
    above, below = defaultdict[str, float](float), defaultdict[str, float](float)
    for name, numerator, denominator in rows:
        above[name] += max(numerator, SHORTEST_SECONDS)
        below[name] += denominator
    return {name: above[name] / below[name] for name in above}


@cache
def shipped_durations() -> Durations:
    return Durations(**tomllib.loads(FILE.read_text(encoding="utf-8")))
