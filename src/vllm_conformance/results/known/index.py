"""Finds the ids that a glob can match without trying each, by the words that the glob holds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from vllm_conformance.results.known.entry import Glob


class CaseIndex:
    def __init__(self, case_ids: Iterable[str]) -> None:
        self._ids = sorted({case_id.casefold() for case_id in case_ids})
        self._known = set(self._ids)
        rows: defaultdict[str, bytearray] = defaultdict(lambda: bytearray(len(self._ids) // 8 + 1))
        for number, case_id in enumerate(self._ids):
            for part in case_id.split("/"):
                rows[part][number // 8] |= 1 << number % 8
        # Each is a set of ids, as the bits of a number.
        self._with_part = {part: int.from_bytes(bits, "little") for part, bits in rows.items()}
        self._parts = "/".join(self._with_part)
        self._with_word: dict[str, int] = {}

    def has_match(self, pattern: Glob) -> bool:
        if pattern.is_literal or pattern.folded in self._known:
            return pattern.folded in self._known
        candidates = (1 << len(self._ids)) - 1
        for word in pattern.words:
            candidates &= self._ids_with(word)
        bits, place = f"{candidates:b}"[::-1] if candidates else "", -1
        while (place := bits.find("1", place + 1)) >= 0:
            if pattern.matches(self._ids[place]):
                return True
        return False

    def _ids_with(self, word: str) -> int:
        if word not in self._with_word:
            self._with_word[word] = 0
            for part in self._with_part if word in self._parts else ():
                self._with_word[word] |= self._with_part[part] if word in part else 0
        return self._with_word[word]
