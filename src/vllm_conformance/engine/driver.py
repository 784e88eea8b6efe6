"""A Driver carries requests to one engine. Checks, the pool and the oracle do not know how."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from vllm_conformance.core.facts import EngineFacts
from vllm_conformance.core.traffic import Run
from vllm_conformance.engine.protocol import Boot, Generate
from vllm_conformance.process.progress import Progress
from vllm_conformance.process.supervision import Launcher


@dataclass(frozen=True)
class Launch:
    """Where an engine runs, and how long it may be silent."""

    name: str
    launcher: Launcher
    environment: Mapping[str, str]
    log: Path
    progress: Progress
    boot_timeout: float
    step_timeout: float


class Driver(ABC):
    """Its methods raise EngineFailure when the engine gives no answer."""

    name: ClassVar[str]

    def __init__(self, launch: Launch) -> None:
        self.launch = launch

    @abstractmethod
    def boot(self, boot: Boot) -> EngineFacts: ...

    @abstractmethod
    def generate(self, workload: Generate) -> Run: ...

    @abstractmethod
    def end(self, gently: bool) -> None:
        """End every process of the engine. `gently` first gives it time to release its device."""
