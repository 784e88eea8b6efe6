"""Sends calls to one server, many at once, and names what goes wrong on the way."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import ssl
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from vllm_conformance.core.errors import Crash, Timeout, UsageError
from vllm_conformance.core.secrets import WITHHELD
from vllm_conformance.engine.http.address import KEY_VARIABLE
from vllm_conformance.engine.http.arrivals import Arrivals
from vllm_conformance.engine.http.calls import Call, Json, Reply
from vllm_conformance.engine.http.routes import ROUTES, malformed
from vllm_conformance.process.progress import Waiting

CONNECT_SECONDS = 30.0
AS_JSON = {"Content-Type": "application/json"}
# Between two looks at a server's health while a call is timed.
PULSE_SECONDS = 0.05
# A gateway gives these when it cannot reach the server. The call is made again after each of these pauses.
OF_A_GATEWAY, RETRY_SECONDS = (502, 503, 504), (0.2, 1.0, 4.0)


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


def _hung(seconds: float) -> Timeout:
    return Timeout("The server hung.", f"It was silent for {seconds:.4g} s.")


async def _abandon(*futures: asyncio.Future[Any]) -> None:
    """An outcome that nobody has read is logged by the garbage collector, in the middle of whatever runs then."""
    for future in futures:
        future.cancel()
    await asyncio.gather(*futures, return_exceptions=True)


class Client:
    def __init__(self, url: str, key: str, timeout: float, may_have_gateway: bool = False) -> None:
        self.url, self._key, self._timeout = url, key, timeout
        self._pauses = RETRY_SECONDS if may_have_gateway else ()
        # When a call last came nearer to its end. A comment that keeps a stream alive does not count.
        self._heard = 0.0
        self._settings: dict[str, Any] = {
            "base_url": url,
            "headers": {"Authorization": f"Bearer {key}"} if key else {},
            "timeout": httpx.Timeout(None, connect=min(timeout, CONNECT_SECONDS)),
            "limits": httpx.Limits(max_connections=None, max_keepalive_connections=0),
            # No proxy from the environment: nothing may go anywhere but to this server.
            "trust_env": False,
            "verify": ssl.create_default_context(),
        }

    def fetch(self, path: str, body: Json | None = None) -> str | None:
        """What a route that does not generate says; None if the server does not have it."""
        status, text = self.exchange(path, body)
        return text if 200 <= status < 300 else None

    def exchange(self, path: str, body: Json | None, wav: bytes | None = None) -> tuple[int, str]:
        """With a sound, the body goes as a form."""
        content: dict[str, Any] = {"data": body, "files": {"file": ("sound.wav", wav)}} if wav else {"json": body}

        async def ask() -> httpx.Response:
            async with httpx.AsyncClient(**self._settings) as http:
                for pause in (*self._pauses, 0):
                    asking = http.request("GET" if body is None else "POST", path, **content)
                    if (answer := await asyncio.wait_for(asking, self._timeout)).status_code not in OF_A_GATEWAY:
                        break
                    await asyncio.sleep(pause)
                return answer

        with self._naming_failures():
            response = asyncio.run(ask())
        # A gateway may keep the other routes to itself.
        if path.startswith("/v1/") or response.status_code == 429:
            self._require_admitted(response.status_code, path == "/v1/models")
        return response.status_code, self._without_key(response.text)

    def send(
        self, calls: Sequence[tuple[Call, bytes]], waiting: Waiting, watch_health: bool = False
    ) -> tuple[list[Reply], Unrest]:
        async def everything() -> tuple[list[Reply], Unrest]:
            async with httpx.AsyncClient(**self._settings) as http:
                arrivals, pauses, delays, crowding = Arrivals([call for call, _ in calls]), [0.0], [0.0], []
                replies = asyncio.gather(*(self._exchange(http, *each, arrivals) for each in calls))
                health = asyncio.gather(*([self._watch_health(http, replies, delays)] if watch_health else []))
                try:
                    self._heard = time.monotonic()
                    while not replies.done():
                        silence = time.monotonic() - self._heard
                        if waiting(silence) or silence > self._timeout:
                            raise _hung(min(silence, self._timeout))
                        began = time.perf_counter()
                        await asyncio.wait([replies], timeout=PULSE_SECONDS)
                        pauses.append(time.perf_counter() - began - PULSE_SECONDS)
                        crowding.append(_runnable_per_core())
                    await health
                finally:
                    await _abandon(replies, health)
                return replies.result(), Unrest(max(pauses), max(delays), statistics.fmean(crowding or [1]))

        with self._naming_failures():
            return asyncio.run(everything())

    async def _watch_health(self, http: httpx.AsyncClient, until: asyncio.Future[Any], delays: list[float]) -> None:
        while not until.done():
            began = time.perf_counter()
            with contextlib.suppress(httpx.RequestError, asyncio.TimeoutError):  # The call itself says why.
                await asyncio.wait_for(http.get("/health"), self._timeout)
            delays.append(time.perf_counter() - began)
            await asyncio.wait([until], timeout=PULSE_SECONDS)

    async def _exchange(self, http: httpx.AsyncClient, call: Call, body: bytes, arrivals: Arrivals) -> Reply:
        reply, request = Reply(call), call.request
        await arrivals.until(request.arrives)
        with arrivals.in_flight():
            reply.moments.append(next(arrivals.moments))
            receiving = asyncio.ensure_future(self._past_gateway(http, reply, body, arrivals))
            if request.abort_after is not None and not call.stream:
                # A whole answer shows no progress, so the neighbours' streams say when to hang up.
                due = asyncio.ensure_future(arrivals.reached(request.arrives + request.abort_after))
                await asyncio.wait([receiving, due], return_when=asyncio.FIRST_COMPLETED)
                due.cancel()
                reply.cut = receiving.cancel()
            if not reply.cut:
                await receiving
            self._heard = time.monotonic()
            reply.moments.append(next(arrivals.moments))
        return reply

    async def _past_gateway(self, http: httpx.AsyncClient, reply: Reply, body: bytes, arrivals: Arrivals) -> None:
        for pause in (*self._pauses, 0):
            began = time.perf_counter()
            await self._receive(http, reply, body, arrivals)
            reply.seconds = time.perf_counter() - began
            if reply.status not in OF_A_GATEWAY or reply.events:
                return
            await asyncio.sleep(pause)

    async def _receive(self, http: httpx.AsyncClient, reply: Reply, body: bytes, arrivals: Arrivals) -> None:
        call = reply.call
        async with http.stream("POST", ROUTES[call.route].path, content=body, headers=AS_JSON) as response:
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
                if len(reply.events) <= call.most_events:
                    self._heard = time.monotonic()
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
            raise UsageError(f"the server at {self.url} {cause} (HTTP {status}); put it in {KEY_VARIABLE}")
        if status == 429:
            raise UsageError(
                f"the server at {self.url} limits the rate of requests (HTTP 429); the suite sends up to a hundred "
                "at once, so lift the limit or name the server behind the gateway"
            )

    @contextlib.contextmanager
    def _naming_failures(self) -> Iterator[None]:
        try:
            yield
        except asyncio.TimeoutError:
            raise _hung(self._timeout) from None
        except httpx.RequestError as error:
            raise Crash("The server does not answer.", f"At {self.url}: {type(error).__name__}: {error}") from None
