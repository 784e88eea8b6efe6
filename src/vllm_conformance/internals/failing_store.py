"""Makes vLLM's example connector lose loads, and say so as a connector must."""

from __future__ import annotations

from itertools import count
from typing import Any

from vllm.distributed.kv_transfer import get_kv_transfer_group


def lose_every_other_load(block_size: int) -> None:
    connector: Any = get_kv_transfer_group()
    load, turns, lost = connector.start_load_kv, count(), set[int]()

    def start_load_kv(*args: Any, **kwargs: Any) -> None:
        metadata, kept = connector._get_connector_metadata(), []
        for request in metadata.requests:
            if request.is_store or next(turns) % 2:
                kept.append(request)
            else:
                lost.update((request.slot_mapping // block_size).tolist())
        metadata.requests = kept
        load(*args, **kwargs)

    def lost_blocks() -> set[int]:
        blocks = set(lost)
        lost.clear()
        return blocks

    connector.start_load_kv, connector.get_block_ids_with_load_errors = start_load_kv, lost_blocks
