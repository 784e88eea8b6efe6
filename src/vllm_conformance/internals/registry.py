"""Reads vLLM's registry of architectures, with what the plugins have put there. No model's code is imported."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import vllm
from vllm.model_executor.models import registry
from vllm.plugins import load_general_plugins
from vllm.transformers_utils.config import _CONFIG_REGISTRY

from vllm_conformance.core.errors import UsageError
from vllm_conformance.core.places import Thrown

VENDORS = ("nvidia", "amd")


@dataclass(frozen=True)
class Registered:
    name: str
    module: str
    class_name: str
    # The tables of vLLM's that list it, such as "text generation". A plugin's own architecture is in none.
    uses: frozenset[str]

    @cached_property
    def sources(self) -> list[Path]:
        """Of vLLM's own code only."""
        if not self.module.startswith("vllm."):
            return []
        path = Path(vllm.__file__).parent.joinpath(*self.module.split(".")[1:])
        return sorted(path.rglob("*.py")) if path.is_dir() else [path.with_suffix(".py")]

    @property
    def has_code_per_vendor(self) -> bool:
        return any(file.parent.name in VENDORS for file in self.sources)

    @cached_property
    def words(self) -> set[str]:
        return {word for file in self.sources for word in re.findall(r"\w+", file.read_text())}

    def config_classes(self) -> Iterator[Any]:
        """Those of vLLM's own that its code names."""
        for model_type, entry in _CONFIG_REGISTRY.items():
            if getattr(entry, "__name__", entry) in self.words:
                with contextlib.suppress(ImportError, AttributeError):
                    yield _CONFIG_REGISTRY[model_type]


def architectures() -> list[Registered]:
    try:
        load_general_plugins()
    except Exception as error:
        raise UsageError(f"a plugin fails as vLLM loads it, so no engine can boot.\n{Thrown.of(error)}") from error
    tables = {
        found[1].lower().replace("_", " "): table
        for name, table in vars(registry).items()
        if (found := re.fullmatch(r"_(\w+)_MODELS", name))
    }
    return [
        Registered(name, *_place_of(entry), frozenset(use for use, table in tables.items() if name in table))
        for name, entry in registry.ModelRegistry.models.items()
    ]


def _place_of(entry: Any) -> tuple[str, str]:
    loaded = getattr(entry, "model_cls", None)
    return (loaded.__module__, loaded.__name__) if loaded else (entry.module_name, entry.class_name)
