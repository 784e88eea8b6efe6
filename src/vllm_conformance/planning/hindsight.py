"""What an earlier run can tell the plan."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from vllm_conformance.core.cases import CaseId
from vllm_conformance.planning.durations import Durations, shipped_durations


@dataclass(frozen=True)
class Hindsight:
    # Of the baseline's times; empty without one. Shards fit together only if they agree in it.
    digest: str = ""
    recorded: Durations | None = None
    # The cases whose result was unexpected.
    failed: frozenset[CaseId] = frozenset()
    # A checksum for each source file of vLLM and its plugins.
    sources: Mapping[str, str] = field(default_factory=dict)

    @property
    def durations(self) -> Durations:
        return self.recorded or shipped_durations()

    def changed(self, sources: Mapping[str, str]) -> list[str]:
        differing = self.sources.items() ^ sources.items() if self.sources and sources else set()
        return sorted({name for name, _ in differing})
