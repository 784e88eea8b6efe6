"""The bit layouts that quantised checkpoints share."""

from __future__ import annotations

from typing import Any

import torch

# The column that each of a word's eight nibbles holds.
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
# The value of each 4-bit float, and how many share one power of two.
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
MX_GROUP, MX_BIAS = 32, 127
FP8_LARGEST = 448.0


def packed(codes: Any, bits: int, word: Any = torch.int32) -> Any:
    """Along the last axis, the first code in the lowest bits."""
    shifts = torch.arange(0, 8 * word.itemsize, bits)
    return (codes.long().unflatten(-1, (-1, len(shifts))) << shifts).sum(-1).to(word)


def unpacked(words: Any, bits: int) -> Any:
    shifts = torch.arange(0, 8 * words.dtype.itemsize, bits, dtype=torch.int32)
    return ((words.int().unsqueeze(-1) >> shifts) & (2**bits - 1)).flatten(-2)
