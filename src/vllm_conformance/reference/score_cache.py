"""Keeps what the reference made of an input, for when the very same input comes again."""

from __future__ import annotations

import contextlib
import hashlib
import os
import pickle
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np

from vllm_conformance.core.digests import files_digest
from vllm_conformance.core.paths import PACKAGE

Scored = TypeVar("Scored")
MOST_BYTES = 2**30
# Rows of logits over a real vocabulary would push everything else out.
MOST_ENTRY_BYTES = 2**22


def _checked(entry: bytes) -> bytes:
    """A damaged entry may still unpickle, and would then give a wrong verdict."""
    return entry + zlib.crc32(entry).to_bytes(4, "big")


class ScoreCache:
    """Only saves time: an entry that cannot be read or written is scored as if there were no cache."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._oracle = (files_digest(PACKAGE.rglob("*.py")), np.__version__)
        self._has_grown = False

    def get(self, inputs: object, score: Callable[[], Scored]) -> Scored:
        """`inputs` must hold all that `score` depends on, but for the suite's own code."""
        if not self._folder:
            return score()
        file = self._folder / hashlib.sha256(pickle.dumps((self._oracle, inputs))).hexdigest()
        with contextlib.suppress(Exception):
            stored = file.read_bytes()
            if stored == _checked(stored[:-4]):
                kept: Scored = pickle.loads(stored[:-4])
                os.utime(file)
                return kept
        scored = score()
        if len(entry := pickle.dumps(scored)) <= MOST_ENTRY_BYTES:
            with contextlib.suppress(OSError):
                self._write(file, _checked(entry))
        return scored

    def _write(self, file: Path, entry: bytes) -> None:
        self._has_grown = True
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as unfinished:
            unfinished.write(entry)
        os.replace(unfinished.name, file)

    def trim(self) -> None:
        """Drop the entries that have been unused for longest."""
        if not (self._folder and self._has_grown):
            return
        room = MOST_BYTES
        with contextlib.suppress(OSError):  # Another worker is trimming.
            for file in sorted(os.scandir(self._folder), key=lambda file: -file.stat().st_mtime_ns):
                room -= file.stat().st_size
                if room < 0:
                    os.unlink(file)
