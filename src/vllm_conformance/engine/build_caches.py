"""What is compiled for one build of vLLM and its plugins, and for how long it is kept."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import string
import time
from collections.abc import Mapping
from itertools import product
from pathlib import Path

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


def compile_caches(build: Mapping[str, str], vllm_root: Path, empty_in: Path | None) -> dict[str, str]:
    """Variables that give a boot its caches.

    vLLM's own cache of traced models starts empty, as it cannot tell when a plugin changes what it traced.
    Unless `empty_in` is given, graphs are kept for each build, and the kernels in them for each set of compilers.
    """
    compilers = {name: value for name, value in build.items() if not ABOVE_THE_COMPILERS.fullmatch(name)}
    # Inductor compiles for the processor in hand, and its key does not say which that is.
    processor = sorted(cpu_flags())
    kept = _in_use(cache_root() / "builds" / json_digest([build, processor]), "modelinfos")
    kernels = _in_use(cache_root() / "kernels" / json_digest([compilers, processor]), "triton")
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
