"""Identifies all that the reference's scores depend on, other than the tokens."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any

import torch

from vllm_conformance.core.digests import files_digest, source_digest
from vllm_conformance.models.checkpoint import files_of

LOADED_SUFFIXES = (".json", ".safetensors", ".bin", ".py")
# Variables that can lower the precision of the host's arithmetic.
ARITHMETIC_SWITCHES = ("ONEDNN_", "DNNL_", "MKL_")


def scorer_digest(folder: Path, model: Any) -> str:
    files = files_digest(file for file in files_of(folder) if file.suffix in LOADED_SUFFIXES)
    # Remote code joins a package of its own as it is loaded, so that one is read for each model.
    remote_code = source_digest({type(model).__module__.partition(".")[0]} - {"transformers"})
    return f"{files} {remote_code} {_host()}"


@functools.cache
def _host() -> str:
    switches = sorted(item for item in os.environ.items() if item[0].startswith(ARITHMETIC_SWITCHES))
    sources = source_digest({"transformers", "vllm_conformance"})
    return f"{sources} {torch.__version__} {torch.backends.cpu.get_cpu_capability()} {switches}"
