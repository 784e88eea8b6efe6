"""What is compiled for one build of vLLM and its plugins, and for how long it is kept."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import shutil
import string
import struct
import time
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import IO

from vllm_conformance.core import seals
from vllm_conformance.core.cpu import cpu_flags
from vllm_conformance.core.digests import json_digest
from vllm_conformance.core.paths import cache_root

# Every pull request is a build. Going by age, not size, spares the ones that other jobs are using.
MOST_IDLE_SECONDS = 7 * 24 * 3600
# These parts of a build decide which kernels are generated, but not what a kernel's source compiles to.
ABOVE_THE_COMPILERS = re.compile(r"vllm.*|suite|source|plugins|transformers")
ANY_DIGEST = "[0-9a-f]" * len(json_digest(None))
# Inductor files a kernel under two base-32 digits of the hash of its source and flags.
KERNEL_FOLDERS = {"locks", *map("".join, product(string.ascii_lowercase + "234567", repeat=2))}
ELF_HEADER = struct.Struct("=4s36xQ10xHH")


class CompileCaches:
    """A run holds the folders that it uses. The first to take one mends it, and the last to leave it seals it."""

    def __init__(self) -> None:
        self._held: dict[Path, IO[str]] = {}

    def variables(self, build: Mapping[str, str], vllm_root: Path, empty_in: Path | None) -> dict[str, str]:
        """Those that give a boot its caches.

        vLLM's own cache of traced models starts empty, as it cannot tell when a plugin changes what it traced.
        Unless `empty_in` is given, graphs are kept for each build, and the kernels in them for each set of compilers.
        """
        compilers = {name: value for name, value in build.items() if not ABOVE_THE_COMPILERS.fullmatch(name)}
        # Inductor compiles for the processor in hand, and its key does not say which that is.
        processor = sorted(cpu_flags())
        kept = self._hold(_in_use(cache_root() / "builds" / json_digest([build, processor]), "modelinfos"))
        kernels = self._hold(_in_use(cache_root() / "kernels" / json_digest([compilers, processor]), "triton"))
        if not empty_in:
            _share(kept / "inductor", kernels)
        if not vllm_root.exists():
            vllm_root.mkdir(parents=True)
            (vllm_root / "modelinfos").symlink_to(kept / "modelinfos")
        inductor = str((empty_in or kept) / "inductor")
        return {
            "VLLM_CACHE_ROOT": str(vllm_root),
            "TORCHINDUCTOR_CACHE_DIR": inductor,
            "VC_INDUCTOR_CACHE": inductor,
            "TRITON_CACHE_DIR": str((empty_in or kernels) / "triton"),
        }

    def _hold(self, folder: Path) -> Path:
        if folder not in self._held:
            with contextlib.suppress(OSError):  # The folder is another user's, or its file system has no locks.
                self._held[folder] = lock = (folder / ".lock").open("a")
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _mend(folder)
                fcntl.flock(lock, fcntl.LOCK_SH)
        return folder

    def release(self) -> None:
        for folder, lock in self._held.items():
            with lock, contextlib.suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _drop_unfinished_libraries(folder)
                seals.seal(folder)
        self._held.clear()


def _mend(folder: Path) -> None:
    """A compiler's files depend on each other, so one that is damaged takes the others with it."""
    if (folder / seals.SEAL).exists() and seals.damaged(folder):
        for name in (*seals.files(folder), seals.SEAL):
            (folder / name).unlink(missing_ok=True)
    _drop_unfinished_libraries(folder)


def _drop_unfinished_libraries(folder: Path) -> None:
    """A linker that is killed leaves its output, which ends before the table of sections that its header names."""
    for file in (folder / name for name in seals.files(folder) if name.endswith(".so")):
        with file.open("rb") as library:
            header = library.read(ELF_HEADER.size).ljust(ELF_HEADER.size)
        magic, table, entry_bytes, entries = ELF_HEADER.unpack(header)
        if magic != b"\x7fELF" or table + entry_bytes * entries > file.stat().st_size:
            file.unlink()


def _share(inductor: Path, kernels: Path) -> None:
    """Done for every boot, as a user may delete the kernels and keep the graphs."""
    inductor.mkdir(exist_ok=True)
    target = os.path.relpath(kernels.resolve(), inductor.resolve())
    for name in KERNEL_FOLDERS.difference(os.listdir(kernels)):
        (kernels / name).mkdir(exist_ok=True)
    for name in KERNEL_FOLDERS.difference(os.listdir(inductor)):
        with contextlib.suppress(OSError):  # Another worker has made it, or this file system has no links.
            (inductor / name).symlink_to(f"{target}/{name}")


def _in_use(folder: Path, mark: str) -> Path:
    is_new = not folder.exists()
    (folder / mark).mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(OSError):  # Another worker is deleting them, or they are another user's.
        os.utime(folder)
        if is_new:
            _delete_idle(folder.parent, mark)
    return folder


def _delete_idle(parent: Path, mark: str) -> None:
    # VC_CACHE may name a folder that also holds things of the user's own.
    for folder in [marked.parent for marked in parent.glob(f"{ANY_DIGEST}/{mark}")]:
        if time.time() - folder.stat().st_mtime > MOST_IDLE_SECONDS:
            shutil.rmtree(folder, ignore_errors=True)
