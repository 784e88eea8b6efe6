"""The checks' handle on an engine's HTTP side."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from vllm_conformance.core.errors import SuiteError
from vllm_conformance.core.tables import Table
from vllm_conformance.engine.driver import Driver
from vllm_conformance.engine.http import description
from vllm_conformance.engine.http.calls import Call, Json, Reply
from vllm_conformance.engine.http.client import Unrest
from vllm_conformance.engine.http.driver import HttpDriver
from vllm_conformance.specs.given import require_no_reasoning


class Server:
    def __init__(self, driving: Callable[[], AbstractContextManager[Driver]], arguments: Table) -> None:
        self._driving = driving
        # All that the user started it with.
        self.arguments = arguments

    def send(self, calls: Sequence[Call]) -> list[Reply]:
        """All at once, but for each request's `arrives`."""
        if any(call.request.structured_outputs for call in calls):
            require_no_reasoning(self.arguments)
        with self._http() as driver:
            return driver.send(calls)[0]

    def timed(self, call: Call) -> tuple[Reply, Unrest]:
        with self._http() as driver:
            [reply], unrest = driver.send([call], watch_health=True)
        return reply, unrest

    def post(self, path: str, wav: bytes | None = None, **fields: object) -> Json:
        """The answer to a valid request, as the server gives it."""
        with self._http() as driver:
            return driver.post(path, fields, wav)

    def metrics(self) -> dict[str, float]:
        """Empty if the server shows none."""
        with self._http() as driver:
            return description.metrics(driver.client)

    @contextmanager
    def _http(self) -> Iterator[HttpDriver]:
        with self._driving() as driver:
            if not isinstance(driver, HttpDriver):
                raise SuiteError("The check asks a server, so it needs a set-up that is `served`.")
            yield driver
