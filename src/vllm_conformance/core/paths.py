"""Where the checks, their data and the caches live."""

from __future__ import annotations

import os
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds both folders inside the package; a checkout holds them at its top.
_ROOT = PACKAGE if (PACKAGE / "conformance").is_dir() else PACKAGE.parents[1]
CHECKS = _ROOT / "conformance"
FIXTURES = _ROOT / "fixtures"
# In the current folder. What a user may want to keep does not go into the cache, which they may delete.
REPORTS = "conformance-reports"
# The entry points that name vendors' checks.
CHECKS_GROUP = "vllm_conformance.checks"


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vllm-conformance"
    return Path(os.environ.get("VC_CACHE") or default).resolve()
