"""What the running case has shown so far, kept for its line in the report."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from vllm_conformance.core.errors import Unproved


@dataclass
class Evidence:
    witnesses: int = 0
    notes: list[str] = field(default_factory=list)
    measurements: dict[str, float] = field(default_factory=dict)
    plot: dict[str, Any] | None = None
    # Of a combination: the features that served together, that fail together, or that vLLM refuses together.
    meetings: list[dict[str, Any]] = field(default_factory=list)


_current = Evidence()


def begin() -> Evidence:
    global _current
    _current = Evidence()
    return _current


def witness(what: str, happened: object) -> None:
    """Make the case an `error` unless its workload exercised the behaviour: no check passes on nothing."""
    if not happened:
        raise Unproved(f"The workload proved nothing.\nIt was meant to show that {what}.")
    _current.witnesses += 1


def note(text: str) -> None:
    if text not in _current.notes:
        _current.notes.append(text)


def measure(name: str, value: float) -> None:
    """A case that measures a thing several times reports the largest."""
    _current.measurements[name] = max(float(value), _current.measurements.get(name, float("-inf")))


def plot(x: str, y: str, values: list[float], limit: float) -> None:
    _current.plot = {"x": x, "y": y, "limit": limit, "values": [float(f"{value:.3g}") for value in values]}


def meeting(outcome: Literal["right", "wrong", "refused"], parts: Iterable[str]) -> None:
    _current.meetings.append({"outcome": outcome, "of": sorted(parts)})
