"""Reads from a scheduler's cache configuration how many blocks a request takes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_conformance.core.facts import CacheGroups

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig

# A request takes the same room in these however long it gets. Not every release has each.
FIXED_KINDS = {"Mamba", "CrossAttention", "EncoderOnlyAttention", "CircularBuffer"}


def cache_groups(cache: KVCacheConfig, config: VllmConfig) -> CacheGroups:
    growing, fixed, reserved = [], 0, 0
    for group in cache.kv_cache_groups:
        # From 0.35 on, a group has a manager in place of one spec.
        if hasattr(group, "kv_cache_spec"):
            kind, block_size = type(group.kv_cache_spec), group.kv_cache_spec.block_size
        else:
            kind, block_size = group.manager_cls, group.block_size
        kinds = {cls.__name__.removesuffix("Spec").removesuffix("Manager") for cls in kind.__mro__}
        if kinds.isdisjoint(FIXED_KINDS):
            growing.append(block_size)
            continue
        if hasattr(group, "kv_cache_spec"):
            most = -(-group.kv_cache_spec.max_memory_usage_bytes(config) // group.kv_cache_spec.page_size_bytes)
        else:
            most = group.max_allocated_blocks_per_request(config)
        # vLLM reckons with a whole step's encoder inputs, and a request holds only its own.
        encoded = getattr(config.model_config.hf_config, "max_source_positions", 0) if "CrossAttention" in kinds else 0
        fixed, reserved = fixed + (-(-encoded // block_size) or most), reserved + most
    return CacheGroups(tuple(growing), fixed, reserved)
