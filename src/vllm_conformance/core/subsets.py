"""Finds the part of something that a failure needs, and the parts that steer clear of known ones."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import combinations
from typing import TypeVar

Part = TypeVar("Part")


def smallest(parts: Sequence[Part], fails: Callable[[list[Part]], bool], in_halves: bool = True) -> list[Part]:
    """Drop parts, the first ones first, until the failure needs each that is left. It must fail with all of them."""
    kept, size = list(parts), max(1, len(parts) // 2) if in_halves else 1
    while True:
        start = 0
        while start < len(kept):
            if fails(rest := kept[:start] + kept[start + size :]):
                kept = rest
            else:
                start += size
        if size == 1:
            return kept
        size = max(1, min(size, len(kept)) // 2)


def apart(parts: Sequence[str], clashes: Iterable[Collection[str]]) -> list[list[str]]:
    """A few subsets that hold no clash whole, and in which every pair meets that can. There is at least one."""
    forbidden = [set(clash) for clash in clashes if clash and set(clash) <= set(parts)]

    def allowed(subset: set[str]) -> bool:
        return not any(clash <= subset for clash in forbidden)

    unmet = [{*each} for size in (2, 1) for each in combinations(parts, size) if allowed({*each})]
    subsets = []
    while unmet:
        subset: set[str] = set()
        for more in (*unmet, *({part} for part in parts)):
            subset |= more if allowed(subset | more) else set()
        subsets.append([part for part in parts if part in subset])
        unmet = [each for each in unmet if not each <= subset]
    return subsets or [[]]
