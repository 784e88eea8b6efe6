"""The suite's version, which names its commit, so that pip replaces one commit with another. The build reads it too."""

from __future__ import annotations

import contextlib
import subprocess
from functools import cache
from importlib import metadata
from pathlib import Path

RELEASE = "0.2"


def from_git(root: Path) -> str:
    """A copy of the source that has no history gets the release alone."""
    if not (root / ".git").exists():
        return RELEASE
    try:
        command = ["git", "-C", str(root), "log", "-1", "--format=%ct+g%H"]
        time, _, commit = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).partition("+")
    except (OSError, subprocess.CalledProcessError):
        return RELEASE
    # The commit's time and not a count, which a shallow clone would not have.
    return f"{RELEASE}.{time}+{commit[:9]}"


@cache
def version() -> str:
    package = Path(__file__).resolve().parents[1]
    if (package / "conformance").is_dir():
        with contextlib.suppress(metadata.PackageNotFoundError):
            return metadata.version("vllm-conformance")
    return from_git(package.parents[1])
