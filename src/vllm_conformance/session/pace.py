"""Says how far a long run is, what it is running, and how long it still has to go."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Sequence

import pytest

from vllm_conformance.core.cases import CaseId
from vllm_conformance.session.context import Context
from vllm_conformance.session.distribution import case_id_in

EVERY_SECONDS = 30.0
# The first cases also pay for imports, so this much work counts as having gone at the expected pace.
ASSUMED_SECONDS = 30.0


class Pace:
    def __init__(self, context: Context) -> None:
        self._context = context
        # The seconds that each unfinished case is expected to take, and those of the finished ones together.
        self._left: dict[CaseId | None, float] = {}
        self._done = 0.0
        self._total = 0
        self._began = self._said = math.inf

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._expect(ids)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._expect(item.nodeid for item in session.items)

    def _expect(self, node_ids: Iterable[str]) -> None:
        if not self._total:
            cases = [case for case in map(case_id_in, node_ids) if case]
            seconds = self._context.selection.hindsight.durations.in_turn(self._context.planned(cases))
            self._left = dict(zip(cases, seconds, strict=True))
            self._total, self._began = len(cases), time.monotonic()
            self._said = self._began

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        now = time.monotonic()
        if now - self._said > EVERY_SECONDS and self._done and (case := case_id_in(nodeid)):
            self._said = now
            slowness = (now - self._began + ASSUMED_SECONDS) / (self._done + ASSUMED_SECONDS)
            seconds = min(sum(self._left.values()) * slowness, self._context.deadline - now)
            count = f"{self._total - len(self._left):,} of {self._total:,} cases done"
            self._context.notices.say(f"{count}, about {max(1, round(seconds / 60))} min left; running {case}")

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self._done += self._left.pop(case_id_in(nodeid), 0)
