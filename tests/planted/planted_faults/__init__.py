"""A vLLM plugin that plants the fault named by PLANTED_FAULT. Importing it needs no vLLM."""

import os

from planted_faults import operational, penalties
from planted_faults.catalogue import FAULTS

__all__ = ["FAULTS", "operational", "penalties", "plant"]


def plant():
    if name := os.environ.get("PLANTED_FAULT"):
        FAULTS[name].plant()
