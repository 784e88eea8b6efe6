"""Refuses a misspelt name, which would otherwise match nothing and so turn a rule off."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable

MOST_LISTED = 40


def suggestion(word: object, choices: Collection[str]) -> str:
    close = difflib.get_close_matches(str(word).lower(), choices, n=1)
    if not close and len(choices) > MOST_LISTED:
        close = difflib.get_close_matches(str(word).lower(), choices, n=1, cutoff=0)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(choices)}"


def require_known(kind: str, words: Iterable[object], choices: Collection[str]) -> None:
    for word in words:
        if word not in choices:
            raise ValueError(f"unknown {kind} {word!r}; {suggestion(word, choices)}")
