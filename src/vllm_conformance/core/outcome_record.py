"""How a case ended, as a record. Known failures, causes and verdicts match on its fields."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import msgspec

from vllm_conformance.core.meetings import headline

# JSON has no infinity.
UNBOUNDED = 1e30


class OutcomeRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    status: str
    # For people. Only an entry's `signature` is looked for in it.
    message: str
    # The sentence that says what was broken. It holds no figure.
    clause: str = ""
    # Where a failure is a list of things, such as functions that compiled: their names.
    culprits: tuple[str, ...] = ()
    # The measured size, and the size that was allowed.
    error: float | None = None
    limit: float | None = None
    # Of tokens that are ruled out: how far the worst one's logit lies below the best.
    gap: float | None = None
    # The file's name and the function, which stay the same from one machine and release to the next.
    place: str = ""
    # Those of the engine.
    features: tuple[str, ...] = ()
    # The kinds of traffic that each wrong request had. Equal sets stand once.
    wrong_requests: tuple[tuple[str, ...], ...] = ()
    # The smallest set of features and kinds of traffic that fails, if that was searched for.
    trigger: tuple[str, ...] | None = None
    # Of an unsupported case: the kind of its reason.
    why: str = ""
    # Beyond its status: "compiled", "other-mode", "ignored", "malformed", "skewed" or "unproved".
    kind: str = ""
    # Of a crash: the innermost frame outside vLLM's plumbing, and the line that raised each exception.
    frame: str = ""
    origins: tuple[str, ...] = ()
    # A statement raised one of them, and not an operation that went wrong.
    on_purpose: bool = False

    @classmethod
    def of(cls, case: Mapping[str, Any]) -> OutcomeRecord:
        return msgspec.convert(case, cls)

    def fields(self) -> dict[str, Any]:
        return {"clause": self.clause, **msgspec.to_builtins(self)}


def headline_of(case: Mapping[str, Any]) -> str:
    """The first line of its message."""
    return str(case.get("clause", "")) if case.get("trigger") is None else headline(case["trigger"])


def bounded(size: float) -> float:
    return float(size) if size < UNBOUNDED else UNBOUNDED
