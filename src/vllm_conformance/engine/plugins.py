"""The plugins of vLLM that are installed, read without importing any."""

from __future__ import annotations

from functools import cache
from importlib import metadata

GROUPS = ("vllm.platform_plugins", "vllm.general_plugins", "vllm.logits_processors")


@cache
def plugin_points() -> tuple[metadata.EntryPoint, ...]:
    return tuple(point for group in GROUPS for point in metadata.entry_points(group=group))


def plugin_packages() -> set[str]:
    """Without vLLM, which has plugins of its own."""
    return {point.module.partition(".")[0] for point in plugin_points()} - {"vllm"}
