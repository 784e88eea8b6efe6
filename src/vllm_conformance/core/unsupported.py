"""The reasons for which a case may be unsupported. There are no others."""

from __future__ import annotations

from collections.abc import Iterable
from enum import Enum

from vllm_conformance.core.errors import Refused, Unsupported


class Reason(Enum):
    """A report has the name, in lower case, as `why`."""

    DECLARED = "The backend declares that it lacks {}."
    ARGUMENTS = "The engine's arguments rule out {}."
    REFERENCE = "The reference cannot follow {}, so no number is judged."
    SIZE = "The engine has no room for {}."
    MODEL = "The check needs a model with {}."
    INSTALLATION = "The check needs {}, which is not installed."
    MACHINE = "The check needs {}, which this machine does not have."
    RELEASE = "The installed vLLM has no {}."
    ENDPOINT = "A running server does not offer {}."
    # The one reason that nobody foresaw, so the summary and the gate show it apart.
    REFUSED = "The installed vLLM refuses {}."

    @property
    def why(self) -> str:
        return self.name.lower()


def ruled_out(reason: Reason, what: str, *details: str, culprits: Iterable[str] = ()) -> Unsupported:
    """`what` completes the reason's sentence. `culprits` are the names of what was refused."""
    kind = Refused if reason is Reason.REFUSED else Unsupported
    return kind(reason.value.format(what), *details, why=reason.why, culprits=tuple(sorted(set(culprits))))


def not_from_outside() -> Unsupported:
    return ruled_out(Reason.ENDPOINT, "its steps or probes, which the check needs")
