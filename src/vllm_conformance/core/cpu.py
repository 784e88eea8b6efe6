"""The instruction sets of the host's CPU."""

from __future__ import annotations

import re
from pathlib import Path


def cpu_flags() -> frozenset[str]:
    """As Linux names them; none on another system."""
    description = Path("/proc/cpuinfo")
    line = description.exists() and re.search(r"^(?:flags|Features)\s*:(.*)", description.read_text(), re.MULTILINE)
    return frozenset(line[1].split() if line else ())
