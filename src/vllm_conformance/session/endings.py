"""Ends a run in good order when it is told to, or when the host runs out of disk or memory."""

from __future__ import annotations

import re
import signal
import threading
from functools import partial

import pytest

from vllm_conformance.core.errors import COULD_NOT_ASK, UsageError, one_line

_FULL_DISK = re.compile(r"No space left on device|Disk quota exceeded")
_NO_MEMORY = re.compile(r"\bMemoryError\b|Cannot allocate memory|can't allocate memory")


def shortage_in(status: str, message: str) -> str | None:
    """An engine that lacks memory may have asked for too much, so that counts against the host only in an `error`."""
    if _FULL_DISK.search(message):
        return "the disk is full"
    return "the host is out of memory" if status == "error" and _NO_MEMORY.search(message) else None


class Endings:
    def __init__(self, config: pytest.Config) -> None:
        if threading.current_thread() is threading.main_thread():
            earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
            config.add_cleanup(partial(signal.signal, signal.SIGTERM, earlier))  # type: ignore[arg-type]

    @pytest.hookimpl(tryfirst=True)
    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if isinstance(error := excinfo.value, OSError | MemoryError | UsageError):
            pytest.exit(one_line(error), COULD_NOT_ASK)
