"""What a report's evidence is evidence of. Results count together only if they agree in all of it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from vllm_conformance.results.records import Record

MODEL, LIBRARY = "model ", "library "


def identity_of(environment: Record) -> Record:
    """By name. A report of format 1 has the build and the device alone."""
    own = environment.get("identity") or {}
    return {
        **environment["build"],
        "device": environment.get("device"),
        **{name.replace("_", " "): own[name] for name in ("suite_code", "known_failures", "arguments") if name in own},
        **(own.get("switches") or {}),
        **{LIBRARY + name: version for name, version in (own.get("libraries") or {}).items()},
        **{MODEL + name: content for name, content in (own.get("models") or {}).items()},
    }


def differences(one: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    return [
        f"{name} {_spelt(one.get(name, 'absent'))} against {_spelt(other.get(name, 'absent'))}"
        for name in sorted(one.keys() | other.keys())
        if one.get(name, ...) != other.get(name, ...)
    ]


def disagreements(one: Record, other: Record) -> list[str]:
    """Between two environments. A model that only one of them ran is no disagreement, and nor is its library."""
    ours, theirs = identity_of(one), identity_of(other)
    unshared = {name for name in ours.keys() ^ theirs.keys() if name.startswith((MODEL, LIBRARY))}
    return differences(*({name: each[name] for name in each.keys() - unshared} for each in (ours, theirs)))


def _spelt(value: object) -> str:
    return "empty" if value == "" else str(value)
