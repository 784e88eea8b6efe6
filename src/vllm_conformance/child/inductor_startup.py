"""Spares each boot the part of Inductor's work that is the same every time."""

from __future__ import annotations

import contextlib
import importlib
import os
from dataclasses import replace
from typing import Any
from unittest import mock

EMPTY_KERNEL = 'extern "C" void kernel(float* values) {}'


def probe_toolchain(cache: str) -> None:
    """Inductor hashes torch and tries the C++ compiler once in a process. Forks inherit the answers."""
    # If the toolchain is broken, each engine finds that out for itself.
    with mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=cache), contextlib.suppress(Exception):
        codecache = importlib.import_module("torch._inductor.codecache")
        codecache.torch_key()
        header = "#include <torch/csrc/inductor/cpp_prefix.h>\n"
        codecache.CppPythonBindingsCodeCache.load_pybinding(["float*"], header + EMPTY_KERNEL, needs_vec_isa=True)


def key_graphs_by_content() -> None:
    """Under vLLM's AOT compilation torch puts a random name into its cache key, so no boot would find a graph."""
    with contextlib.suppress(ImportError, AttributeError):
        pickler = importlib.import_module("torch._functorch._aot_autograd.autograd_cache").AOTAutogradCachePickler
        reduce = pickler._reduce_aot_config

        def reduce_without_name(self: Any, config: Any) -> Any:
            named = getattr(config, "precompile_backend_id", None)
            return reduce(self, replace(config, precompile_backend_id=None) if named else config)

        pickler._reduce_aot_config = reduce_without_name
