"""Ends a run in good order when it is told to, or when the host runs out of disk or memory."""

from __future__ import annotations

import re
import signal
import threading
from functools import partial

import pytest

from vllm_conformance.core.errors import COULD_NOT_ASK, EngineFailure, Outcome, UsageError, one_line
from vllm_conformance.core.places import Thrown

_FULL_DISK = re.compile(r"No space left on device|Disk quota exceeded")
_NO_MEMORY = re.compile(r"\bMemoryError\b|Cannot allocate memory|can't allocate memory")


def shortage_in(error: BaseException | None) -> str | None:
    """An engine that lacks memory may have asked for too much, so that counts against the host only in an `error`."""
    thrown = error.thrown if isinstance(error, Outcome) else [Thrown.of(error)] if error else []
    words = " ".join(f"{each.kind} {each.words}" for each in thrown)
    if _FULL_DISK.search(words):
        return "the disk is full"
    return "the host is out of memory" if not isinstance(error, EngineFailure) and _NO_MEMORY.search(words) else None


class Endings:
    def __init__(self, config: pytest.Config) -> None:
        if threading.current_thread() is threading.main_thread():
            earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
            config.add_cleanup(partial(signal.signal, signal.SIGTERM, earlier))  # type: ignore[arg-type]

    @pytest.hookimpl(tryfirst=True)
    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if isinstance(error := excinfo.value, OSError | MemoryError | UsageError):
            pytest.exit(one_line(error), COULD_NOT_ASK)
