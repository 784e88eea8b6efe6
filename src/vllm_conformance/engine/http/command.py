"""Writes engine arguments as the words of `vllm serve`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any


def option_words(name: str, value: Any) -> list[str]:
    option = name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{option}" if value else f"--no-{option}"]
    if isinstance(value, list | tuple):
        return [f"--{option}", *map(_word, value)] if value else []
    return [f"--{option}={_word(value)}"]


def _word(value: Any) -> str:
    return json.dumps(value) if isinstance(value, Mapping) else str(value)
