"""The lines of results.jsonl: their shapes, and what a case's line means."""

from __future__ import annotations

import json
import math
from typing import Any, Literal, get_args

from vllm_conformance.core.cases import STATUSES

FORMAT = 1
FAILURES = ("fail", "crash", "timeout", "blocked")

Record = dict[str, Any]
Standing = Literal["unexpected", "missing", "known", "pass", "unsupported"]
STANDINGS: tuple[Standing, ...] = get_args(Standing)

_NULL = type(None)
_NUMBER = (float, int, _NULL)
_TYPE_NAMES: dict[type, str] = {
    str: "text",
    int: "an integer",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}
_CASE_TEXT = ("id", "family", "backend", "model", "mode", "dtype", "status", "message")
_REQUIRED: dict[str, dict[str, tuple[type, ...]]] = {
    "run": {"format": (int,)},
    "plan": {"cases": (list,)},
    "environment": {"build": (dict,)},
    "case": {**dict.fromkeys(_CASE_TEXT, (str,)), "known": (bool,)},
    "cell": {"cell": (str,)},
    "problem": {"message": (str,)},
}
_OPTIONAL: dict[str, dict[str, tuple[type, ...]]] = {
    "plan": {"shard": (list,), "selection": (dict,)},
    "environment": {"backend": (str,), "variables": (dict,)},
    "case": {
        **dict.fromkeys(("reason", "link", "problem", "reproduce", "log"), (str,)),
        "seconds": _NUMBER,
        "notes": (list,),
        "measurements": (dict,),
        "plot": (dict,),
    },
    "cell": {"setup": (str,), "boot_seconds": _NUMBER, "steps": (dict,)},
    "end": {"interrupted": (bool,)},
}


def standing(case: Record) -> Standing:
    """How a case counts towards a verdict, as opposed to what happened to it."""
    status = case["status"]
    if case.get("problem") or status == "error":
        return "unexpected"
    if status == "unsupported":
        return "unsupported"
    if status == "pass":
        return "unexpected" if case["known"] else "pass"
    return "known" if case["known"] else "unexpected"


def check_shape(record: object) -> None:
    """Raise ValueError for a field that readers rely on. Unknown types and fields are let through."""
    if not isinstance(record, dict) or not isinstance(record.get("type"), str):
        raise ValueError("not a JSON object with a 'type'")
    kind = record["type"]
    for name, types in _REQUIRED.get(kind, {}).items():
        if type(record.get(name)) not in types:
            raise ValueError(f"the {kind} record's {name!r} is missing or not {_TYPE_NAMES[types[0]]}")
    for name, types in _OPTIONAL.get(kind, {}).items():
        if record.get(name) is not None and type(record[name]) not in types:
            raise ValueError(f"the {kind} record's {name!r} is not {_TYPE_NAMES[types[0]]}")
    if kind == "case":
        _check_id(record["id"])
        if record["status"] not in STATUSES:
            raise ValueError(f"status {record['status']!r} is not one of {', '.join(STATUSES)}")
    elif kind == "plan":
        for case_id in record["cases"]:
            _check_id(case_id)
        _check_shard(record.get("shard"))
    elif kind == "cell":
        for times in (record.get("steps") or {}).values():
            if not isinstance(times, dict) or any(type(times.get(name)) not in _NUMBER for name in ("median", "worst")):
                raise ValueError("the cell record's 'steps' do not hold times")


def _check_id(case_id: object) -> None:
    if not isinstance(case_id, str) or case_id.count("/") != 4:
        raise ValueError(f"{case_id!r} is not a case id (backend/model/mode/dtype/requirement)")


def _check_shard(shard: list[Any] | None) -> None:
    if shard is not None and not ([type(n) for n in shard] == [int, int] and 1 <= shard[0] <= shard[1]):
        raise ValueError(f"shard {shard!r} is not [I, N] with I from 1 to N")


def to_json(value: object) -> str:
    """Strict JSON on one line, with null for NaN and the infinities."""
    try:
        return json.dumps(value, allow_nan=False)
    except ValueError:
        return json.dumps(_finite(value), allow_nan=False)


def _finite(value: object) -> object:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return value
