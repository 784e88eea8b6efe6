"""Counts what a process holds. Resident memory moves with the allocator, so live things are counted instead."""

from __future__ import annotations

import contextlib
import gc

import psutil
import torch


def holdings() -> dict[str, int]:
    gc.collect()
    objects, storages = gc.get_objects(), {}
    for tensor in (each for each in objects if type(each) is torch.Tensor):
        with contextlib.suppress(RuntimeError, NotImplementedError):  # Not every device shows its storage.
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
    # A table of numbers that grows is one object however large it gets.
    entries = sum(len(each) for each in objects if type(each) in (dict, list, set))
    process = psutil.Process()
    return {
        "objects and entries": len(objects) + entries,
        "bytes of tensors": sum(storages.values()),
        "open files": process.num_fds(),
        "threads": process.num_threads(),
    }
