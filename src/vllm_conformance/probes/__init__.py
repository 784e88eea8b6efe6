"""Probes run inside each vLLM worker. They report what compiled, and what ran."""

from __future__ import annotations

from collections.abc import Iterable
from types import CodeType
from typing import Any, ClassVar

from vllm_conformance.core.facts import Compilation as Compilation


class Calls:
    """The Python functions that one engine step called, counted by code object."""

    def __init__(self, counts: dict[CodeType, int]) -> None:
        self.counts = counts

    @classmethod
    def among(cls, profiled: Iterable[Any]) -> Calls:
        return cls({each.code: each.callcount for each in profiled if isinstance(each.code, CodeType)})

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
