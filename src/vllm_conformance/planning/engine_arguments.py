"""Reads `--engine-config` and `--engine-arg` into one table. Only vLLM can say whether it has those names."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vllm_conformance.core.documents import shallow
from vllm_conformance.core.errors import UsageError
from vllm_conformance.core.tables import merged

MAX_FILE_BYTES = 1 << 20


def read_engine_arguments(file: str | None, assignments: Sequence[str]) -> dict[str, Any]:
    """The command line wins over the file, as it does for `vllm serve`."""
    return merged(_from_file(Path(file).expanduser()) if file else {}, *map(_from_assignment, assignments))


def _from_assignment(assignment: str) -> dict[str, Any]:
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
        return dict(shallow(_entry(path, value)))
    except ValueError as error:
        raise UsageError(f"engine argument {path:.60}: {error}") from None


def _from_file(path: Path) -> dict[str, Any]:
    import yaml

    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"larger than the limit for an engine configuration, {MAX_FILE_BYTES >> 20} MiB")
        text = path.read_text(encoding="utf-8-sig")
        if not isinstance(table := yaml.safe_load(text), dict):
            raise ValueError("it must hold one argument a line, such as `max-model-len: 8192`")
        names = [str(key.value).lower().replace("-", "_") for key, _ in yaml.compose(text, yaml.SafeLoader).value]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"{twice[0]} is given twice")
        # YAML reads some values as dates, which vLLM takes as text.
        table = json.loads(json.dumps(table, default=str))
        entries = [shallow(_entry(name, value)) for name, value in table.items()]
    except yaml.MarkedYAMLError as error:  # Its own message quotes the line, which may hold a key.
        raise UsageError(f"{path}, line {error.problem_mark.line + 1}: {error.problem}") from None
    except (OSError, ValueError, TypeError, RecursionError, yaml.YAMLError) as error:
        raise UsageError(f"{path}: {error}") from error
    return merged(*entries)


def _entry(path: str, value: Any) -> dict[str, Any]:
    """Nested names are left as they are, since some tables hold names of the user's own."""
    name, *nested = path.strip().lstrip("-").split(".")
    name = name.lower().replace("-", "_")
    if name.startswith("no_") and isinstance(value, bool):
        name, value = name.removeprefix("no_"), not value
    for inner in reversed(nested):
        value = {inner: value}
    return {name: value}
