"""What a launcher can be asked."""

from __future__ import annotations

from vllm_conformance.process.wire import Question


class Fork(Question[int]):
    """Start `service`, given as module:Class, and answer with its process id. Its socket follows the question."""

    service: str
    # Bytes, as a variable or a path need not be text.
    environment: dict[bytes, bytes]
    log: bytes


class Execute(Question[int]):
    """Start a program, and answer with its process id."""

    command: list[bytes]
    environment: dict[bytes, bytes]
    log: bytes


class ExitStatus(Question[int | None]):
    pid: int


class End(Question[None]):
    pid: int
    grace: float


LauncherQuestion = Fork | Execute | ExitStatus | End
