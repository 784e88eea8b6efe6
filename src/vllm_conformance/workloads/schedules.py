"""A schedule of requests as a small file that can be replayed."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from vllm_conformance.core.errors import UsageError
from vllm_conformance.core.paths import cache_root
from vllm_conformance.core.traffic import Request

FORMAT = 1
FIELDS = {spec.name: str(spec.type) for spec in fields(Request) if spec.name != "adapter"}


def write_schedule(requests: Sequence[Request]) -> Path:
    rows = ",\n".join(json.dumps({"prompt": request.prompt, **request.settings()}) for request in requests)
    text = f'{{"format": {FORMAT}, "requests": [\n{rows}\n]}}\n'
    path = cache_root() / "schedules" / f"{hashlib.sha256(text.encode()).hexdigest()[:12]}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def read_schedule(path: str | Path) -> list[Request]:
    try:
        schedule = json.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UsageError(f"{path}: {error}") from error
    if not isinstance(schedule, dict) or schedule.get("format") != FORMAT:
        raise UsageError(f'{path}: this release reads schedules with "format": {FORMAT}')
    rows = schedule.get("requests")
    if not rows or not isinstance(rows, list):
        raise UsageError(f'{path}: "requests" must list one request or more')
    return [_request(row, f"{path}: request {index}") for index, row in enumerate(rows)]


def _request(row: Any, where: str) -> Request:
    if not isinstance(row, dict) or not row.get("prompt") or not row.get("max_tokens"):
        raise UsageError(f"{where} needs a prompt and max_tokens")
    for name, value in row.items():
        if name not in FIELDS:
            raise UsageError(f"{where} has an unknown field {name!r}; valid: {', '.join(FIELDS)}")
        if isinstance(value, list) != FIELDS[name].startswith("tuple") or not _is_numeric(value):
            raise UsageError(f"{where}: {name} must be of type {FIELDS[name]}")
    return Request(**{name: _frozen(value) for name, value in row.items()})


def _is_numeric(value: Any) -> bool:
    return all(map(_is_numeric, value)) if isinstance(value, list) else isinstance(value, int | float)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
