"""Removes the shared memory that a killed engine would leave in /dev/shm."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

import psutil

FOLDER = Path("/dev/shm")
_MAPPED = re.compile(rf" {FOLDER}/([^/\n]+)$", re.MULTILINE)


class Segments:
    """Those of one process group. Made before the group's first process starts."""

    def __init__(self) -> None:
        self._seen, self._own = _present(), set[str]()

    def note(self, group: int) -> None:
        """Only a process that is alive shows what it has mapped, so this is called again and again."""
        if new := _present() - self._seen - self._own:
            self._own |= new & _mapped_by(pid for pid in psutil.pids() if _group_of(pid) == group)

    def remove(self, group: int) -> None:
        """A segment that some other process has mapped is not the engine's alone."""
        if left := self._own & _present():
            for name in left - _mapped_by(pid for pid in psutil.pids() if _group_of(pid) != group):
                with contextlib.suppress(OSError):
                    (FOLDER / name).unlink()


def _present() -> set[str]:
    return {file.name for file in FOLDER.glob("*")}


def _group_of(pid: int) -> int | None:
    with contextlib.suppress(OSError):
        return os.getpgid(pid)
    return None


def _mapped_by(pids: Iterable[int]) -> set[str]:
    names: set[str] = set()
    for pid in pids:
        with contextlib.suppress(OSError):
            names.update(_MAPPED.findall(Path(f"/proc/{pid}/maps").read_text(errors="surrogateescape")))
    return names
