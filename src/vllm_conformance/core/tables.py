"""Nested tables of engine arguments."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Table = Mapping[str, Any]


def merged(*tables: Table, keep_none: bool = False) -> dict[str, Any]:
    """Later tables win. Nested tables merge, and None removes an argument, except where it is a model's setting."""
    result: dict[str, Any] = {}
    for name, value in (item for table in tables for item in table.items()):
        earlier = result.get(name)
        below = earlier if isinstance(earlier, Mapping) else {}
        result[name] = (
            merged(below, value, keep_none=keep_none or name == "hf_overrides") if isinstance(value, Mapping) else value
        )
    return {name: value for name, value in result.items() if keep_none or value is not None}


def nested(path: Sequence[str], value: Any) -> Any:
    for name in reversed(path):
        value = {name: value}
    return value


def opened(value: object) -> Any:
    """The table or the list that a string holds as JSON; else None."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
            return json.loads(value)
    return None


def leaves(table: Table) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in table.items():
        if isinstance(value, Mapping):
            yield from (((name, *path), leaf) for path, leaf in leaves(value))
        else:
            yield (name,), value


def without(table: Table, other: Table) -> dict[str, Any]:
    """What is left of a table once the other's names are taken out."""
    left = {}
    for name, value in table.items():
        if name not in other:
            left[name] = value
        elif isinstance(value, Mapping) and isinstance(other[name], Mapping) and (rest := without(value, other[name])):
            left[name] = rest
    return left
