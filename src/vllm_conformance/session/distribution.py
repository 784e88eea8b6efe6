"""Spreads cases over xdist's workers."""

from __future__ import annotations

import re
import time
from functools import cached_property
from itertools import groupby
from typing import Any

import pytest

from vllm_conformance.core.cases import REQUIREMENT_ID, CaseId
from vllm_conformance.planning.shares import parcels
from vllm_conformance.session.context import Context

_CASE_IN_NODE_ID = re.compile(rf"\[((?:[^/\[\]]+/){{4}}{REQUIREMENT_ID})\]")


def case_id_in(node_id: str) -> CaseId | None:
    match = _CASE_IN_NODE_ID.search(node_id)
    return CaseId.parse(match[1]) if match else None


class Distribution:
    def __init__(self, context: Context) -> None:
        self._context = context

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["vc_finished"] = sorted(self._context.finished)
        node.workerinput["vc_seconds_left"] = self._context.deadline - time.monotonic()

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        from xdist.scheduler import LoadScopeScheduling

        selection, planned = self._context.selection, self._context.planned

        class InParcels(LoadScopeScheduling):
            """A worker gets an engine's cases together, so that none boots twice."""

            @cached_property
            def _places(self) -> dict[CaseId | None, str]:
                cases = planned([case for case in map(case_id_in, self.collection or ()) if case])
                ordered = (
                    [list(visit) for _, visit in groupby(cases, lambda case: case.engine)]
                    if selection.time_budget
                    else parcels(cases, self.numnodes, selection.hindsight.durations)
                )
                return {case.id: f"{place:09}" for place, parcel in enumerate(ordered) for case in parcel}

            def _split_scope(self, nodeid: str) -> str:
                return self._places.get(case_id_in(nodeid), nodeid)

            def _assign_work_unit(self, node: Any) -> None:
                self.workqueue.move_to_end(min(self.workqueue), last=False)
                super()._assign_work_unit(node)

        return InParcels(config, log)
