"""The lines of results.jsonl: their shapes, and what a case's line means."""

from __future__ import annotations

import json
import math
from typing import Annotated, Any, Literal, get_args

import msgspec

from vllm_conformance.core.cases import STATUSES
from vllm_conformance.core.census import Census
from vllm_conformance.core.documents import converted
from vllm_conformance.results.explanation import Explanation

FORMAT = 2
READABLE_FORMATS = (1, 2)
FAILURES = ("fail", "crash", "timeout", "blocked")

Record = dict[str, Any]
# The worst first. "upstream" is a known fault of vLLM's, which is not the vendor's to fix.
Standing = Literal["unexpected", "missing", "known", "pass", "upstream", "unsupported"]
STANDINGS: tuple[Standing, ...] = get_args(Standing)

_CaseId = Annotated[str, msgspec.Meta(pattern=r"^[^/]*(/[^/]*){4}$")]
_CASE_ID = "a case id (backend/model/mode/dtype/requirement)"


# What readers rely on in each type of record. A record is kept as it was read, with any field that is not named here.
class RunLine(msgspec.Struct):
    format: int


class PlanLine(msgspec.Struct):
    cases: Annotated[list[_CaseId], msgspec.Meta(description=f"a list with nothing that is not {_CASE_ID}")]
    shard: tuple[int, int] | None = None
    selection: Record | None = None
    revision: Annotated[int, msgspec.Meta(ge=1)] | None = None
    notes: list[str] | None = None
    # By backend: how many cases the profile has, and those of the plan that it does not have.
    profile_sizes: dict[str, int] | None = None
    beyond_profile: list[str] = []

    def __post_init__(self) -> None:
        if self.shard and not 1 <= self.shard[0] <= self.shard[1]:
            raise ValueError(f"shard {list(self.shard)} is not [I, N] with I from 1 to N")


class IdentityLine(msgspec.Struct):
    switches: Record | None = None
    models: Record | None = None
    libraries: dict[str, str] | None = None


class ScopeLine(msgspec.Struct):
    backend: str
    entry: str
    cases: int
    ran: int
    judged: int
    failed: int


class EnvironmentLine(msgspec.Struct):
    build: Record
    backend: str | None = None
    variables: Record | None = None
    rehearsal: str | None = None
    device: str | None = None
    identity: IdentityLine | None = None
    cpu_flags: list[str] | None = None
    plugin_packages: list[str] | None = None


class Meeting(msgspec.Struct):
    outcome: Literal["right", "wrong", "refused", "apart"]
    of: list[str]


class CaseLine(msgspec.Struct):
    id: Annotated[_CaseId, msgspec.Meta(description=_CASE_ID)]
    family: str
    backend: str
    model: str
    mode: str
    dtype: str
    status: str
    message: str
    known: bool
    reason: str | None = None
    link: str | None = None
    problem: str | None = None
    fixed: str | None = None
    clause: str = ""
    culprits: list[str] = []
    error: float | None = None
    limit: float | None = None
    gap: float | None = None
    place: str = ""
    features: list[str] = []
    wrong_requests: list[list[str]] = []
    trigger: list[str] | None = None
    why: str = ""
    kind: str = ""
    frame: str = ""
    origins: list[str] = []
    on_purpose: bool = False
    shipped: bool = False
    engine: tuple[str, str] | None = None
    reproduce: str | None = None
    log: str | None = None
    seconds: float | None = None
    notes: list[Any] | None = None
    measurements: Record | None = None
    plot: Record | None = None
    meetings: list[Meeting] | None = None

    def __post_init__(self) -> None:
        if self.status not in STATUSES:
            raise ValueError(f"status {self.status!r} is not one of {', '.join(STATUSES)}")


class StepTimes(msgspec.Struct):
    median: float | None = None
    worst: float | None = None


class CellLine(msgspec.Struct):
    cell: str
    setup: str | None = None
    boot_seconds: float | None = None
    steps: dict[str, StepTimes] | None = None


class BootLine(msgspec.Struct):
    cell: str
    setup: str | None = None
    arguments: Record | None = None
    variables: Record | None = None
    resolved: Record | None = None
    changes: Record | None = None
    set: dict[str, list[str]] | None = None
    designs: list[str] = []


class CensusLine(Census, kw_only=True):
    cell: str
    setup: str


class LeftOutLine(msgspec.Struct):
    cases: list[_CaseId]
    stopped: list[str]


class ProblemLine(msgspec.Struct):
    message: str


class EndLine(msgspec.Struct):
    interrupted: bool | None = None


_SHAPES: dict[str, type[msgspec.Struct]] = {
    "run": RunLine,
    "plan": PlanLine,
    "environment": EnvironmentLine,
    "case": CaseLine,
    "earlier": CaseLine,
    "scope": ScopeLine,
    "cell": CellLine,
    "boot": BootLine,
    "census": CensusLine,
    "explanation": Explanation,
    "left_out": LeftOutLine,
    "problem": ProblemLine,
    "end": EndLine,
}


def standing(case: Record) -> Standing:
    """How a case counts towards a verdict, as opposed to what happened to it."""
    status = case["status"]
    if case.get("as_in_baseline"):
        return "known"
    if case.get("problem") or status == "error":
        return "unexpected"
    if status == "unsupported":
        return "unsupported"
    if status == "pass":
        return "unexpected" if case["known"] else "pass"
    return "unexpected" if not case["known"] else "upstream" if case.get("shipped") else "known"


def check_shape(record: object) -> None:
    """Raise ValueError for a field that readers rely on. Unknown types and fields are let through."""
    if not isinstance(record, dict) or not isinstance(record.get("type"), str):
        raise ValueError("not a JSON object with a 'type'")
    if shape := _SHAPES.get(record["type"]):
        try:
            converted(record, shape)
        except ValueError as error:
            raise ValueError(f"in the {record['type']} record, {error}") from None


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
