"""A vLLM plugin that plants the faults named by PLANTED_FAULT. Importing it needs neither vLLM nor torch."""

import os
from importlib import import_module

from planted_faults.catalogue import FAULTS, HARNESS_PLANTS

AREAS = (
    "numerics",
    "dispatch",
    "batch",
    "penalties",
    "sampling",
    "recompile",
    "mode",
    "request_state",
    "caches",
    "lora",
    "speculation",
    "parallel",
    "transfer",
    "combination",
    "operators",
    "ignored_options",
    "context",
    "unused_parameters",
    "quantization",
    "multimodal",
    "pooling",
    "structured",
    "server",
    "operational",
    "endurance",
    "options_and_doors",
    "gaudi",
)
for area in AREAS:
    import_module(f"{__name__}.{area}")


def plant():
    for name in os.environ.get("PLANTED_FAULT", "").split():
        (FAULTS[name].plant if name in FAULTS else HARNESS_PLANTS[name])()
