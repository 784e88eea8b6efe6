"""The ways a case can end short of a pass, and the one way a run cannot start."""

from __future__ import annotations

from typing import ClassVar

from vllm_conformance.core.cases import Status

NOT_WITH_SPECULATION = "vLLM takes neither logit_bias nor min_p under speculative decoding, and the check needs one."
NO_INSIDE = "The check needs an engine's steps or probes, which a server does not show."


class UsageError(Exception):
    """The question could not be asked: a bad argument or a bad file. Exit status 2."""


class Outcome(Exception):
    status: ClassVar[Status]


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


class EngineFailure(Outcome):
    """The engine gave no answer."""


class Crash(EngineFailure):
    status = "crash"


class Timeout(EngineFailure):
    status = "timeout"


class Blocked(EngineFailure):
    status = "blocked"
