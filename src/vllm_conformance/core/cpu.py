"""The host's CPU as Linux describes it. On another system it has no name and no flags."""

from __future__ import annotations

import re
from pathlib import Path


def cpu_flags() -> frozenset[str]:
    return frozenset(_field("flags|Features").split())


def cpu_name() -> str:
    return _field("model name").strip()


def _field(names: str) -> str:
    description = Path("/proc/cpuinfo")
    line = description.exists() and re.search(rf"^(?:{names})\s*:(.*)", description.read_text(), re.MULTILINE)
    return line[1] if line else ""
