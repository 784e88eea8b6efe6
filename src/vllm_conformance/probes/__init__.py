"""Probes run inside each vLLM worker. They report what compiled, and what ran."""

from __future__ import annotations

from dataclasses import dataclass
from types import CodeType
from typing import Any, ClassVar


@dataclass(frozen=True)
class Compilation:
    function: str
    # The failed guard, or the key that missed a cache.
    cause: str = ""
    # The wrapped module that was running, where there was one.
    module: str = ""

    def __post_init__(self) -> None:
        # A probe may well give a cache key as it is, and only text crosses to the report.
        for name, value in vars(self).items():
            object.__setattr__(self, name, "" if value is None else str(value))


class Calls:
    """The Python functions that one engine step called, counted by code object."""

    def __init__(self, counts: dict[CodeType, int]) -> None:
        self.counts = counts

    def of(self, function: Any) -> int:
        return self.counts.get(function.__code__, 0)


class Probe:
    """Built in each worker when the engine's warmup has ended; `worker` is vLLM's worker object."""

    name: ClassVar[str]

    def __init__(self, worker: Any) -> None:
        self.worker = worker

    def applies(self) -> bool:
        """False if the stack lacks this compiler altogether, so that there is nothing to watch."""
        return True

    def compilations(self) -> list[Compilation]:
        """What has compiled or been captured since the last call, or since the probe was built."""
        raise NotImplementedError

    def provoke(self) -> None:
        """Cause one real compilation that `compilations` must then report, and leave the engine usable."""
        raise NotImplementedError

    def signals(self, calls: Calls) -> dict[str, int]:
        """How often this compiler's output ran in the step just ended, by signal name.

        Called once before the first watched step too, so that a probe can reset a counter of its own.
        """
        return {}
