"""The child's side of a conversation with the pytest process."""

from __future__ import annotations

import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from vllm_conformance.core.errors import Crash, Outcome, SuiteError, UsageError
from vllm_conformance.core.paths import PACKAGE

# Each beat wakes the pytest process, which would cost a tiny model a twentieth of its step.
BEAT_SECONDS = 0.1


class Service:
    """Its public methods are what the pytest process may ask."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._last_beat = 0.0

    def beat(self) -> None:
        if time.monotonic() - self._last_beat > BEAT_SECONDS:
            self._last_beat = time.monotonic()
            self.connection.send(("beat", None))

    def close(self) -> None:
        """Called when the pytest process has hung up."""

    def blame(self, error: Exception) -> Exception:
        return SuiteError(f"The suite failed in a child process: {type(error).__name__}\n{describe(error)}")

    def serve(self) -> None:
        try:
            while True:
                method, args = self.connection.recv()
                self.connection.send(self._answer(getattr(self, method), args))
        except (EOFError, ConnectionError):
            pass
        finally:
            self.close()

    def _answer(self, method: Callable[..., Any], args: tuple[Any, ...]) -> tuple[str, Any]:
        try:
            return "done", method(*args)
        except (Outcome, UsageError) as verdict:
            return "raised", verdict
        except Exception as error:
            traceback.print_exc()
            return "raised", self.blame(error)


def describe(error: BaseException) -> str:
    origin = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {str(error)[:2000]}\nRaised at {origin.filename}:{origin.lineno} in {origin.name}."


def crash_or_own_fault(error: Exception) -> Outcome:
    """An exception from the suite's own lines must not pass for the engine's, as a known failure could hide it."""
    origin = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
    if origin.is_relative_to(PACKAGE):
        return SuiteError(f"The suite failed to drive the engine: {type(error).__name__}\n{describe(error)}")
    return Crash(f"The engine raised {type(error).__name__}.\n{describe(error)}")
