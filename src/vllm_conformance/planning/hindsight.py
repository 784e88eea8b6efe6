"""What an earlier run can tell the plan."""

from __future__ import annotations

from dataclasses import dataclass

from vllm_conformance.core.cases import CaseId
from vllm_conformance.planning.durations import Durations, shipped_durations


@dataclass(frozen=True)
class Hindsight:
    # Of the baseline's times; empty without one. Shards fit together only if they agree in it.
    digest: str = ""
    recorded: Durations | None = None
    # The cases whose result was unexpected.
    failed: frozenset[CaseId] = frozenset()

    @property
    def durations(self) -> Durations:
        return self.recorded or shipped_durations()
