"""Spreads cases over xdist's workers."""

from __future__ import annotations

import re
from typing import Any

import pytest

from vllm_conformance.core.cases import REQUIREMENT_ID, CaseId

_CASE_IN_NODE_ID = re.compile(rf"\[((?:[^/\[\]]+/){{4}}{REQUIREMENT_ID})\]")


def case_id_in(node_id: str) -> CaseId | None:
    match = _CASE_IN_NODE_ID.search(node_id)
    return CaseId.parse(match[1]) if match else None


def scheduler(config: pytest.Config, log: Any) -> Any:
    from xdist.scheduler import LoadScopeScheduling

    class ByModel(LoadScopeScheduling):
        """A worker gets a model's modes together, so that no engine boots twice."""

        def _split_scope(self, nodeid: str) -> str:
            case_id = case_id_in(nodeid)
            return case_id.group if case_id else nodeid

    return ByModel(config, log)
