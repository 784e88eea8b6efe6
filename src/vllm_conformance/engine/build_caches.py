"""What is compiled for one build of vLLM and its plugins, and for how long it is kept."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Mapping
from pathlib import Path

from vllm_conformance.core.digests import json_digest
from vllm_conformance.core.paths import cache_root

# Every pull request is a build. Going by age, not size, spares the ones that other jobs are using.
MOST_IDLE_SECONDS = 7 * 24 * 3600


def compile_caches(build: Mapping[str, str], vllm_root: Path, empty_in: Path | None) -> dict[str, str]:
    """Variables that give a boot its caches.

    vLLM's own cache of traced models starts empty, as it cannot tell when a plugin changes what it traced.
    Inductor's and Triton's are keyed by content, so they are kept, one for each build, unless `empty_in` is given.
    """
    kept = _folder_of(build)
    if not vllm_root.exists():
        vllm_root.mkdir(parents=True)
        (vllm_root / "modelinfos").symlink_to(kept / "modelinfos")
    inductor = str((empty_in or kept) / "inductor")
    return {
        "VLLM_CACHE_ROOT": str(vllm_root),
        "TORCHINDUCTOR_CACHE_DIR": inductor,
        "VC_INDUCTOR_CACHE": inductor,
        "TRITON_CACHE_DIR": str((empty_in or kept) / "triton"),
    }


def _folder_of(build: Mapping[str, str]) -> Path:
    folder = cache_root() / "builds" / json_digest(build)
    is_new = not folder.exists()
    (folder / "modelinfos").mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(OSError):  # Another worker is deleting them, or they are another user's.
        os.utime(folder)
        if is_new:
            _delete_idle(folder.parent)
    return folder


def _delete_idle(builds: Path) -> None:
    # VC_CACHE may name a folder whose `builds/` also holds things of the user's own.
    for folder in [mark.parent for mark in builds.glob("*/modelinfos")]:
        if time.time() - folder.stat().st_mtime > MOST_IDLE_SECONDS:
            shutil.rmtree(folder, ignore_errors=True)
