"""What a case sent to its engines, kept only while the case is being explained."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vllm_conformance.core.errors import EngineFailure
from vllm_conformance.core.pooling import PoolingRun
from vllm_conformance.core.traffic import Run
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
