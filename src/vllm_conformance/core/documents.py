"""Holds a table that a user wrote to a msgspec struct, and words the refusal for that user."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from typing import Any, TypeVar, get_args

import msgspec

from vllm_conformance.core.spelling import require_known

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

__all__ = ["TOO_DEEP", "converted", "shallow", "tomllib", "typed_table"]

MOST_LEVELS = 32
TOO_DEEP = f"nested more deeply than the limit, {MOST_LEVELS} levels"

Shape = TypeVar("Shape", bound=msgspec.Struct)


def shallow(document: Any) -> Any:
    """Raises ValueError for one that is nested so deeply that later code would run out of stack on it."""
    level = [document]
    for _ in range(MOST_LEVELS + 1):
        level = [
            inner
            for each in level
            if isinstance(each, dict | list)
            for inner in (each.values() if isinstance(each, dict) else each)
        ]
    if level:
        raise ValueError(TOO_DEEP)
    return document


def typed_table(table: Mapping[str, Any], shape: type[Shape], noun: str = "field") -> Shape:
    """For a table that people type: letter case does not matter in its keys, and an unknown one is a typo."""
    require_known(noun, (key.lower() for key in table), shape.__struct_fields__)
    folded: dict[str, Any] = {}
    for key, value in table.items():
        if key.lower() in folded:
            raise ValueError(f"{key.lower()!r} is given twice, in different letter case")
        folded[key.lower()] = value
    return converted(folded, shape)


def converted(table: Mapping[str, Any], shape: type[Shape]) -> Shape:
    """Raises ValueError. A field says what it must be in the description of its `msgspec.Meta`."""
    try:
        return msgspec.convert(table, shape)
    except msgspec.ValidationError as error:
        raise ValueError(_reworded(str(error), shape)) from None


def _reworded(refusal: str, shape: type[msgspec.Struct]) -> str:
    if missing := re.fullmatch(r"Object missing required field `(\w+)`", refusal):
        return f"{missing[1]!r} is missing"
    cause, _, path = refusal.partition(" - at `$.")
    for field in msgspec.structs.fields(shape):
        if re.match(rf"{field.name}\b", path):
            metas = (each for each in get_args(field.type) if isinstance(each, msgspec.Meta))
            if wanted := next((meta.description for meta in metas if meta.description), None):
                return f"{field.name} must be {wanted} ({cause})"
            return f"{field.name!r} is wrong ({cause})"
    return refusal
