"""Spares each boot the part of Inductor's work that is the same every time."""

from __future__ import annotations

import contextlib
import importlib
import os
from unittest import mock

EMPTY_KERNEL = 'extern "C" void kernel(float* values) {}'


def probe_toolchain(cache: str) -> None:
    """Inductor hashes torch and tries the C++ compiler once in a process. Forks inherit the answers."""
    # An engine that needs a broken toolchain meets the same error itself.
    with mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=cache), contextlib.suppress(Exception):
        codecache = importlib.import_module("torch._inductor.codecache")
        codecache.torch_key()
        instruction_set()
        header = "#include <torch/csrc/inductor/cpp_prefix.h>\n"
        codecache.CppPythonBindingsCodeCache.load_pybinding(["float*"], header + EMPTY_KERNEL, needs_vec_isa=True)


def instruction_set() -> str:
    return str(importlib.import_module("torch._inductor.cpu_vec_isa").pick_vec_isa())
