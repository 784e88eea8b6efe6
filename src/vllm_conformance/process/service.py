"""The child's side of a conversation with the pytest process."""

from __future__ import annotations

import time
import traceback
from multiprocessing.connection import Connection
from typing import Any, ClassVar

from vllm_conformance.core.errors import SuiteError
from vllm_conformance.core.places import Thrown
from vllm_conformance.process.wire import RAISABLE, Beat, Done, Raised, decode, encode

# Each beat wakes the pytest process, which would cost a tiny model a twentieth of its step.
BEAT_SECONDS = 0.1


class Service:
    # The union of the questions that `answer` takes.
    questions: ClassVar[Any]

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._last_beat = 0.0

    def answer(self, question: Any) -> object:
        raise NotImplementedError

    def beat(self) -> None:
        if time.monotonic() - self._last_beat > BEAT_SECONDS:
            self._last_beat = time.monotonic()
            self.connection.send_bytes(encode(Beat()))

    def close(self) -> None:
        """Called when the pytest process has hung up."""

    def blame(self, error: Exception) -> Exception:
        return own_fault("The suite failed in a child process", error)

    def serve(self) -> None:
        try:
            while True:
                self.connection.send_bytes(encode(self._reply(self.connection.recv_bytes())))
        except (EOFError, ConnectionError):
            pass
        finally:
            self.close()

    def _reply(self, message: bytes) -> Done | Raised:
        try:
            return Done.of(self.answer(decode(message, self.questions)))
        except tuple(RAISABLE.values()) as verdict:
            return Raised.of(verdict)
        except Exception as error:
            traceback.print_exc()
            return Raised.of(self.blame(error))


def own_fault(what: str, error: Exception) -> SuiteError:
    thrown = Thrown.of(error)
    return SuiteError(f"{what}: {thrown.kind}", str(thrown), thrown=(thrown,))
