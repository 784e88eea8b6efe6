"""Writes engine arguments as the words of `vllm serve`."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any


def server_words(command: Sequence[str], arguments: Mapping[str, Any]) -> list[str]:
    # The server keeps its statistics unless told not to, and has no word for keeping them.
    options = {name: value for name, value in arguments.items() if name not in ("model", "disable_log_stats")}
    words = [arguments["model"] if word == "{model}" else word for word in command]
    return words + [word for option in options.items() for word in option_words(*option)]


def option_words(name: str, value: Any) -> list[str]:
    option = name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{option}" if value else f"--no-{option}"]
    if isinstance(value, list | tuple):
        return [f"--{option}", *map(_word, value)] if value else []
    return [f"--{option}={_word(value)}"]


def _word(value: Any) -> str:
    return json.dumps(value) if isinstance(value, Mapping) else str(value)
