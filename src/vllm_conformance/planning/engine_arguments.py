"""Reads `--engine-config` and `--engine-arg`. Only vLLM can say what the names and values mean."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vllm_conformance.core.documents import shallow
from vllm_conformance.core.errors import UsageError
from vllm_conformance.core.tables import merged, nested, opened

MAX_FILE_BYTES = 1 << 20
# A name with dashes, which may go on after a dot, and its value as it was written.
Entry = tuple[str, Any]


def read_entries(file: str | None, assignments: Sequence[str]) -> list[Entry]:
    """A later one wins, so the command line wins over the file, as it does for `vllm serve`."""
    return [*(_from_file(Path(file).expanduser()) if file else ()), *map(_from_assignment, assignments)]


def as_table(entries: Sequence[Entry]) -> dict[str, Any]:
    """What can be told without vLLM: enough to select cases, and to name the arguments in a report."""
    return merged(*(nested([name_of(key), *key.split(".")[1:]], opened(value) or value) for key, value in entries))


def name_of(key: str) -> str:
    return key.partition(".")[0].replace("-", "_")


def _from_assignment(assignment: str) -> Entry:
    path, equals, text = (part.strip() for part in assignment.partition("="))
    if not equals or not all(path.split(".")):
        raise UsageError(f"an engine argument is NAME=VALUE, such as enforce-eager=true; {path!r} is not")
    try:
        value = json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except (ValueError, RecursionError) as error:
        if text.startswith(("{", "[")):
            raise UsageError(f"the value of engine argument {path} is not JSON: {error}") from None
        value = text
    try:
        return _entry(path, value)
    except ValueError as error:
        raise UsageError(f"engine argument {path:.60}: {error}") from None


def _from_file(path: Path) -> list[Entry]:
    import yaml

    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"larger than the limit for an engine configuration, {MAX_FILE_BYTES >> 20} MiB")
        if not isinstance(table := yaml.safe_load(path.read_text(encoding="utf-8-sig")), dict):
            raise ValueError("it must hold one argument a line, such as `max-model-len: 8192`")
        # YAML reads some values as dates, which vLLM takes as text.
        return [_entry(*item) for item in json.loads(json.dumps(table, default=str)).items()]
    except yaml.MarkedYAMLError as error:  # Its own message quotes the line, which may hold a key.
        raise UsageError(f"{path}, line {error.problem_mark.line + 1}: {error.problem}") from None
    except (OSError, ValueError, TypeError, RecursionError, yaml.YAMLError) as error:
        raise UsageError(f"{path}: {error}") from error


def _entry(path: str, value: Any) -> Entry:
    """Nested names are left as they are, since some tables hold names of the user's own."""
    name, *inner = path.strip().lstrip("-").split(".")
    name = name.lower().replace("_", "-")
    if name.startswith("no-") and isinstance(value, bool):
        name, value = name.removeprefix("no-"), not value
    shallow(nested([name, *inner], opened(value) or value))
    return ".".join([name, *inner]), value
