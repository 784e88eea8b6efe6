"""The ways a case can end short of a pass, and the one way a run cannot start."""

from __future__ import annotations

from typing import ClassVar

from vllm_conformance.core.cases import Status

# The exit status of a UsageError.
COULD_NOT_ASK = 2
NOT_WITH_SPECULATION = "vLLM takes neither logit_bias nor min_p under speculative decoding, and the check needs one."
NO_INSIDE = "The check needs an engine's steps or probes, which a server does not show."


class UsageError(Exception):
    """The question could not be asked: a bad argument or a bad file."""


class OutOfTime(BaseException):
    """The run's time budget ended during a case. It is no Exception, so that no check takes it for an answer."""


class Outcome(Exception):
    status: ClassVar[Status]
    # Where a failure is a list of things, such as functions that compiled: their names.
    culprits: tuple[str, ...] = ()

    def is_like(self, other: Outcome) -> bool:
        return type(self) is type(other) and str(self).partition("\n")[0] == str(other).partition("\n")[0]


class Nonconformance(Outcome):
    """The engine answered, and the answer breaks a requirement."""

    status = "fail"


class SuiteError(Outcome):
    """The suite could not ask or judge; this says nothing about the engine."""

    status = "error"


class Unproved(SuiteError):
    """The workload did not reach the behaviour that the check is about."""


class Unsupported(Outcome):
    """An enumerated limit rules the case out."""

    status = "unsupported"


class Refused(Unsupported):
    """At boot, vLLM turned down an optional feature in so many words."""


class EngineFailure(Outcome):
    """The engine gave no answer."""

    # The innermost one outside vLLM's plumbing, if its log shows a stack.
    frame = ""

    def is_like(self, other: Outcome) -> bool:
        """Among several ranks a worker's error arrives as a RuntimeError, and only its place stays the same."""
        same_place = isinstance(other, type(self)) and bool(self.frame) and self.frame == other.frame
        return same_place or super().is_like(other)


class Crash(EngineFailure):
    status = "crash"


class Timeout(EngineFailure):
    status = "timeout"


class Blocked(EngineFailure):
    status = "blocked"


def one_line(error: OSError | MemoryError | UsageError) -> str:
    """Why the run could not be made."""
    if isinstance(error, UsageError):
        return str(error)
    if isinstance(error, MemoryError):
        return "the host is out of memory"
    return f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror or error)
