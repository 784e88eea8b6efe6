"""How large an engine the suite asks for. A size that is not stated follows those that are."""

from __future__ import annotations

from vllm_conformance.core.tables import Table
from vllm_conformance.models.checkpoint import Checkpoint

MAX_LENGTH, MAX_SEQUENCES, PREFILL_CHUNK = 640, 72, 192
LARGE_SEQUENCES, LARGE_CHUNK = 512, 2048
# The power of two that a long context crosses, and the room beyond it.
LONG_CONTEXT = {"smoke": 2**13, "standard": 2**13, "release": 2**15}
BEYOND = 256
TINY_KV_CACHE_BYTES, REAL_KV_CACHE_BYTES = 2**27, 2**31
SHARE = "gpu_memory_utilization"
# The device's runtime, graphs and workspaces take several GiB, however small the model is.
LEAST_DEVICE_BYTES, LARGEST_SHARE = 6 * 2**30, 0.9
# With one of these, the user or a variant sizes the cache.
CACHE_SIZES = {SHARE, "num_gpu_blocks_override"}
TOKENS_A_ROW = 160
MOST_IMAGES, ROOM_FOR_REAL_IMAGES = 3, 2**13


def length(chosen: Table, long_context_of: str | None) -> int:
    """Room to cross the chunk and two blocks, however large they were chosen, and that profile's long context."""
    splits, budget = chosen.get("enable_chunked_prefill") is not False, chosen.get("max_num_batched_tokens", 0)
    wanted = max(
        MAX_LENGTH,
        MAX_LENGTH - PREFILL_CHUNK + budget if splits else 0,
        2 * chosen.get("block_size", 0) + 128,
        LONG_CONTEXT[long_context_of] + BEYOND if long_context_of else 0,
    )
    # A prompt that may not be split must fit one step, or vLLM does not boot.
    return int(min(wanted, budget) if budget and not splits else wanted)


def arguments(
    stated: Table, length: int, large: bool, budget_multiple: int = 1, encoder_length: int = 0
) -> dict[str, int]:
    """vLLM wants a step to have room for each row's tokens, and for a whole prompt if it may not split one."""
    rows, chunk = (LARGE_SEQUENCES, LARGE_CHUNK) if large else (MAX_SEQUENCES, PREFILL_CHUNK)
    whole = length if stated.get("enable_chunked_prefill") is False else 0
    a_row = 1 + ((stated.get("speculative_config") or {}).get("num_speculative_tokens") or 0)
    # The same budget limits the encoder, and a batch is full only if its rows can start together.
    of_rows = max(a_row, encoder_length) * stated.get("max_num_seqs", rows)
    budget = max(chunk, whole, 2 * stated.get("max_num_seqs", 0), of_rows)
    return {
        "max_model_len": length,
        "max_num_seqs": min(rows, max(1, stated.get("max_num_batched_tokens", budget) // a_row)),
        "max_num_batched_tokens": _rounded_up(budget, budget_multiple),
    }


def highest_position(stated: Table, length: int) -> int:
    """A warmup may put a whole chunk after a context that is nearly as long as the limit."""
    return _rounded_up(length + max(min(length, LARGE_CHUNK), stated.get("max_num_batched_tokens", 0)), 128)


def _rounded_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def cache_bytes(checkpoint: Checkpoint, tiny: bool, dtype: str, length: int, rows: int) -> int:
    # Recurrent state takes room for each row, however short it is.
    least = TINY_KV_CACHE_BYTES * -(-rows // MAX_SEQUENCES) if tiny else REAL_KV_CACHE_BYTES
    tokens = max(2 * length, rows * (TOKENS_A_ROW + checkpoint.encoder_length))
    return max(least, tokens * checkpoint.cache_values_per_token * (4 if dtype == "float32" else 2))


def memory_share(declared: float, device_memory: int) -> float:
    return max(declared, min(LARGEST_SHARE, round(LEAST_DEVICE_BYTES / device_memory, 2)))
