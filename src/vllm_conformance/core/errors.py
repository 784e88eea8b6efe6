"""The ways a case can end short of a pass, and the one way a run cannot start."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar

from vllm_conformance.core.cases import Status
from vllm_conformance.core.meetings import headline
from vllm_conformance.core.outcome_record import OutcomeRecord
from vllm_conformance.core.places import Thrown

# The exit status of a UsageError.
COULD_NOT_ASK = 2
Same = TypeVar("Same", bound="Outcome")


class UsageError(Exception):
    """The question could not be asked: a bad argument or a bad file."""


class OutOfTime(BaseException):
    """The run's time budget ended during a case. It is no Exception, so that no check takes it for an answer."""

    # A failure that the case had met, and was still looking into.
    found: Outcome | None = None


class Outcome(Exception):
    """`facts` are fields of its OutcomeRecord."""

    status: ClassVar[Status]
    kind: ClassVar[str] = ""

    def __init__(self, clause: str, *details: str, thrown: tuple[Thrown, ...] = (), frame: str = "", **facts: Any):
        self.details = tuple(filter(None, details))
        # The exceptions behind it, and the innermost frame outside vLLM's plumbing.
        self.thrown, self.frame = thrown, frame
        self._facts = facts
        trigger = facts.get("trigger")
        message = "\n".join([*([] if trigger is None else [headline(trigger)]), clause, *self.details])
        raised = {"origins": tuple(str(each.origin) for each in thrown), "frame": frame}
        facts = facts | raised | {"on_purpose": any(each.on_purpose for each in thrown[-1:])}
        self.record = OutcomeRecord(self.status, message, clause, kind=self.kind, **facts)
        super().__init__(message)

    def amended(self: Same, *details: str, **facts: Any) -> Same:
        kept = {"thrown": self.thrown, "frame": self.frame, **self._facts}
        return type(self)(self.record.clause, *self.details, *details, **kept | facts)

    def is_like(self, other: Outcome) -> bool:
        """Among several ranks a worker's error arrives as a RuntimeError, and only its place stays the same."""
        same_place = bool(self.frame) and self.frame == other.frame
        return type(self) is type(other) and (same_place or self.record.clause == other.record.clause)


class Nonconformance(Outcome):
    """The engine answered, and the answer breaks a requirement."""

    status = "fail"


class Ignored(Nonconformance):
    """The engine accepted an option, and does not have it."""

    kind = "ignored"


class Malformed(Nonconformance):
    """The answer has no values that could be compared."""

    kind = "malformed"


class Recompiled(Nonconformance):
    """Something compiled, which only a new engine would do again."""

    kind = "compiled"


class Skewed(Nonconformance):
    """Each sampled token is allowed, and together they are too unlikely."""

    kind = "skewed"


class OtherMode(Nonconformance):
    """The requests were not served in the mode that was asked for."""

    kind = "other-mode"


class SuiteError(Outcome):
    """The suite could not ask or judge; this says nothing about the engine."""

    status = "error"


class Unproved(SuiteError):
    """The workload did not reach the behaviour that the check is about."""

    kind = "unproved"


class Unsupported(Outcome):
    """It comes from `core.unsupported.ruled_out`."""

    status = "unsupported"


class Refused(Unsupported):
    """vLLM turned something down in so many words, and the backend's declaration does not foresee that."""


class EngineFailure(Outcome):
    """The engine gave no answer."""


class Crash(EngineFailure):
    status = "crash"


class Timeout(EngineFailure):
    status = "timeout"


class Blocked(EngineFailure):
    status = "blocked"


@contextmanager
def looking_into(failure: Outcome) -> Iterator[None]:
    """The failure stands even if the time budget ends in the block."""
    try:
        yield
    except OutOfTime as end:
        end.found = failure
        raise


def one_line(error: OSError | MemoryError | UsageError) -> str:
    """Why the run could not be made."""
    if isinstance(error, UsageError):
        return str(error)
    if isinstance(error, MemoryError):
        return "the host is out of memory"
    return f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror or error)
