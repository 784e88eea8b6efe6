"""What the running case has shown so far, kept for its line in the report."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from vllm_conformance.core.errors import Unproved
from vllm_conformance.core.outcome_record import UNBOUNDED, bounded


@dataclass
class Evidence:
    witnesses: int = 0
    notes: list[str] = field(default_factory=list)
    measurements: dict[str, float] = field(default_factory=dict)
    plot: dict[str, Any] | None = None
    # Of a combination: the features that served together, that fail together, that vLLM refuses together,
    # or that never met.
    meetings: list[dict[str, Any]] = field(default_factory=list)


_current = Evidence()


def begin() -> Evidence:
    global _current
    _current = Evidence()
    return _current


@contextmanager
def aside() -> Iterator[None]:
    """What is measured in the block stays out of the case's own figures."""
    figures, _current.measurements = (_current.measurements, _current.plot), {}
    try:
        yield
    finally:
        _current.measurements, _current.plot = figures


def size_of(measured: Mapping[str, Any]) -> dict[str, float]:
    """The RMS error of logprobs or vectors, or else the largest error over its limit, as fields of an OutcomeRecord."""
    numbers = {name: bounded(each) if isinstance(each, int | float) else UNBOUNDED for name, each in measured.items()}
    if "RMS error" in numbers:
        return {"error": numbers["RMS error"]} | ({"limit": numbers["RMS limit"]} if "RMS limit" in numbers else {})
    ratios = [value for name, value in numbers.items() if name.endswith("error / limit")]
    return {"error": max(ratios), "limit": 1.0} if ratios else {}


def size() -> dict[str, float]:
    return size_of(_current.measurements)


def witness(what: str, happened: object) -> None:
    """Make the case an `error` unless its workload exercised the behaviour: no check passes on nothing."""
    if not happened:
        raise Unproved("The workload proved nothing.", f"It was meant to show that {what}.")
    _current.witnesses += 1


def require_some() -> None:
    witness("the check reached the behaviour that it is about", _current.witnesses)


def restart() -> None:
    """For a second try at the same case."""
    vars(_current).update(vars(Evidence()))


def note(text: str) -> None:
    if text not in _current.notes:
        _current.notes.append(text)


def measure(name: str, value: float) -> None:
    """A case that measures a thing several times reports the largest."""
    _current.measurements[name] = max(float(value), _current.measurements.get(name, float("-inf")))


def plot(x: str, y: str, values: list[float], limit: float) -> None:
    _current.plot = {"x": x, "y": y, "limit": limit, "values": [float(f"{value:.3g}") for value in values]}


def meeting(outcome: Literal["right", "wrong", "refused", "apart"], parts: Iterable[str]) -> None:
    _current.meetings.append({"outcome": outcome, "of": sorted(parts)})
