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
    # An engine that needs a broken toolchain meets the same error itself.
    with mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=cache), contextlib.suppress(Exception):
        codecache = importlib.import_module("torch._inductor.codecache")
        codecache.torch_key()
        _instruction_set()
        header = "#include <torch/csrc/inductor/cpp_prefix.h>\n"
        codecache.CppPythonBindingsCodeCache.load_pybinding(["float*"], header + EMPTY_KERNEL, needs_vec_isa=True)


def _instruction_set() -> str:
    return str(importlib.import_module("torch._inductor.cpu_vec_isa").pick_vec_isa())


def tag_graphs(tag: str) -> None:
    """torch's cache key leaves out the CPU, and any switch that changes how an operator is lowered."""
    import torch

    torch.compiler.config.cache_key_tag += f" {tag} {torch.backends.cpu.get_cpu_capability()}"
    # Inductor's compile workers read it from here, and key their autotuning by it.
    os.environ["TORCH_COMPILE_CACHE_KEY_TAG"] = torch.compiler.config.cache_key_tag


def key_graphs_by_content() -> None:
    """Under vLLM's AOT compilation torch puts a random name into its cache key, so no boot would find a graph."""
    with contextlib.suppress(ImportError, AttributeError):
        pickler = importlib.import_module("torch._functorch._aot_autograd.autograd_cache").AOTAutogradCachePickler
        reduce = pickler._reduce_aot_config

        def reduce_without_name(self: Any, config: Any) -> Any:
            named = getattr(config, "precompile_backend_id", None)
            return reduce(self, replace(config, precompile_backend_id=_instruction_set()) if named else config)

        pickler._reduce_aot_config = reduce_without_name
