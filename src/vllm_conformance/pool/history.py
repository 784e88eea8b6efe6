"""What a case sent to its engines, kept only while the case is being explained."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_conformance.core.errors import EngineFailure
from vllm_conformance.core.pooling import PoolingRun
from vllm_conformance.core.traffic import Run
from vllm_conformance.engine.http.calls import Exchange
from vllm_conformance.engine.protocol import Generate, Pool
from vllm_conformance.specs.spec import EngineSpec


@dataclass(frozen=True)
class Sent:
    spec: EngineSpec
    overrides: Mapping[str, Any]
    # Equal for all that one boot served.
    boot: int
    # None if the engine did not boot.
    workload: Generate | Pool | None
    outcome: Run | PoolingRun | EngineFailure


@dataclass
class CaseHistory:
    # Where a worker saves the first wrong call of an operator.
    call_file: Path
    sent: list[Sent] = field(default_factory=list)
    # The engine in which an operator was called by itself.
    called: EngineSpec | None = None
    # The server that was asked last, and each batch of calls that it got.
    server: EngineSpec | None = None
    exchanges: list[list[Exchange]] = field(default_factory=list)
