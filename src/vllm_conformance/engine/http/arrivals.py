"""When each call of a workload is sent."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from itertools import count

from vllm_conformance.engine.http.calls import Call


class Arrivals:
    """A server shows no steps, so the tokens of its streams stand for them: a request arrives after so many."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self.moments = count()
        self._unsent = sorted(call.request.arrives for call in calls)
        self._step, self._live = self._unsent[0] if calls else 0, 0
        self._moved = asyncio.Event()

    async def reached(self, step: int) -> None:
        while self._step < step:
            await self._moved.wait()

    async def until(self, step: int) -> None:
        await self.reached(step)
        self._unsent.remove(step)

    def advance(self, step: int) -> None:
        if step > self._step:
            self._step = step
            self._moved.set()
            self._moved = asyncio.Event()

    @contextlib.contextmanager
    def in_flight(self) -> Iterator[None]:
        self._live += 1
        try:
            yield
        finally:
            self._live -= 1
            if self._unsent and not self._live:
                self.advance(self._unsent[0])
