"""Sends calls to one server, many at once, and names what goes wrong on the way."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import ssl
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from vllm_conformance.core.errors import Crash, Timeout, UsageError
from vllm_conformance.engine.environment import WITHHELD
from vllm_conformance.engine.http.address import KEY_VARIABLES
from vllm_conformance.engine.http.arrivals import Arrivals
from vllm_conformance.engine.http.calls import Call, Json, Reply
from vllm_conformance.engine.http.routes import ROUTES, malformed

CONNECT_SECONDS = 30.0
# Between two looks at a server's health while a call is timed.
PULSE_SECONDS = 0.05


@dataclass(frozen=True)
class Unrest:
    """How disturbed the hosts were while calls were under way."""

    # The longest that this process stood still, and the longest that the server took to say that it was healthy.
    own_pause: float
    server_pause: float
    # The threads of this host that wanted to run, for each core; never less than 1.
    crowding: float


def _runnable_per_core() -> float:
    runnable = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0])
    return max(1.0, (runnable - 1) / (os.cpu_count() or 1))


class Client:
    def __init__(self, url: str, key: str, timeout: float) -> None:
        self.url, self._key, self._timeout = url, key, timeout
        self._settings: dict[str, Any] = {
            "base_url": url,
            "headers": {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {}),
            "timeout": httpx.Timeout(timeout, connect=min(timeout, CONNECT_SECONDS)),
            "limits": httpx.Limits(max_connections=None, max_keepalive_connections=0),
            # No proxy from the environment: nothing may go anywhere but to this server.
            "trust_env": False,
            "verify": ssl.create_default_context(),
        }

    def fetch(self, path: str, body: Json | None = None) -> str | None:
        """What a route that does not generate says; None if the server does not have it."""
        with self._naming_failures(), httpx.Client(**self._settings) as http:
            response = http.request("GET" if body is None else "POST", path, json=body)
        # A gateway may keep the other routes to itself.
        if path.startswith("/v1/") or response.status_code == 429:
            self._require_admitted(response.status_code, path == "/v1/models")
        return self._without_key(response.text) if response.is_success else None

    def send(
        self, calls: Sequence[tuple[Call, bytes]], waiting: Callable[[], None], watch_health: bool = False
    ) -> tuple[list[Reply], Unrest]:
        async def everything() -> tuple[list[Reply], Unrest]:
            async with httpx.AsyncClient(**self._settings) as http:
                arrivals, pauses, delays, crowding = Arrivals([call for call, _ in calls]), [0.0], [0.0], []
                replies = asyncio.gather(*(self._exchange(http, *each, arrivals) for each in calls))
                health = asyncio.gather(*([self._watch_health(http, replies, delays)] if watch_health else []))
                while not replies.done():
                    waiting()
                    began = time.perf_counter()
                    await asyncio.wait([replies], timeout=PULSE_SECONDS)
                    pauses.append(time.perf_counter() - began - PULSE_SECONDS)
                    crowding.append(_runnable_per_core())
                await health
                return replies.result(), Unrest(max(pauses), max(delays), statistics.fmean(crowding or [1]))

        with self._naming_failures():
            return asyncio.run(everything())

    async def _watch_health(self, http: httpx.AsyncClient, until: asyncio.Future[Any], delays: list[float]) -> None:
        while not until.done():
            began = time.perf_counter()
            with contextlib.suppress(httpx.RequestError):  # The call itself says why.
                await http.get("/health")
            delays.append(time.perf_counter() - began)
            await asyncio.wait([until], timeout=PULSE_SECONDS)

    async def _exchange(self, http: httpx.AsyncClient, call: Call, body: bytes, arrivals: Arrivals) -> Reply:
        reply, request = Reply(call), call.request
        await arrivals.until(request.arrives)
        with arrivals.in_flight():
            reply.moments.append(next(arrivals.moments))
            began = time.perf_counter()
            receiving = asyncio.ensure_future(self._receive(http, reply, body, arrivals))
            if request.abort_after is not None and not call.stream:
                # A whole answer shows no progress, so the neighbours' streams say when to hang up.
                due = asyncio.ensure_future(arrivals.reached(request.arrives + request.abort_after))
                await asyncio.wait([receiving, due], return_when=asyncio.FIRST_COMPLETED)
                due.cancel()
                reply.cut = receiving.cancel()
            if not reply.cut:
                await receiving
            reply.seconds = time.perf_counter() - began
            reply.moments.append(next(arrivals.moments))
        return reply

    async def _receive(self, http: httpx.AsyncClient, reply: Reply, body: bytes, arrivals: Arrivals) -> None:
        call = reply.call
        async with http.stream("POST", ROUTES[call.route].path, content=body) as response:
            self._require_admitted(response.status_code, False)
            reply.status = response.status_code
            if not (call.stream and response.is_success):
                await response.aread()
                reply.body = self._parsed(call, response.text) if response.is_success else self._error(response.text)
                return
            tokens = 0
            async for line in response.aiter_lines():
                data = line.removeprefix("data:").strip()
                if not line.startswith("data:") or data == "[DONE]":
                    continue
                event = self._parsed(call, data)
                if error := event.get("error"):
                    code = error.get("code") if isinstance(error, dict) else None
                    reply.status, reply.body = code if isinstance(code, int) else 500, self._error(data)
                    return
                reply.events.append(event)
                tokens += sum(len(choice.get("token_ids") or ()) for choice in event.get("choices") or ())
                arrivals.advance(call.request.arrives + tokens // call.request.n)
                if call.request.abort_after is not None and tokens >= call.request.abort_after:
                    reply.cut = True
                    break
        try:
            reply.body = ROUTES[call.route].join(reply.events)
        except (LookupError, TypeError) as error:
            raise malformed(call, f"does not join into an answer ({type(error).__name__}: {error})") from error

    def _parsed(self, call: Call, text: str) -> Json:
        with contextlib.suppress(ValueError):
            if isinstance(parsed := json.loads(text), dict):
                return parsed
        raise malformed(call, f"is not a JSON object: {self._without_key(text)!r:.200}")

    def _error(self, text: str) -> Json:
        return {"error": self._without_key(text)}

    def _without_key(self, text: str) -> str:
        """A server may quote the key. A very short one is a placeholder, and would match innocent text."""
        return text.replace(self._key, WITHHELD) if len(self._key) > 5 else text

    def _require_admitted(self, status: int, always_open: bool) -> None:
        if status == 401 or (status == 403 and always_open):
            cause = "refused the key" if self._key else "needs a key"
            raise UsageError(f"the server at {self.url} {cause} (HTTP {status}); put it in {KEY_VARIABLES[0]}")
        if status == 429:
            raise UsageError(
                f"the server at {self.url} limits the rate of requests (HTTP 429); the suite sends up to a hundred "
                "at once, so lift the limit or name the server behind the gateway"
            )

    @contextlib.contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except httpx.ReadTimeout:
            raise Timeout(f"The server hung.\nIt was silent for {self._timeout:g} s.") from None
        except httpx.RequestError as error:
            raise Crash(f"The server does not answer.\nAt {self.url}: {type(error).__name__}: {error}") from None
