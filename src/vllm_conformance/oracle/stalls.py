"""Tells a stall from a busy host, by comparing a first request with its own repeats."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from vllm_conformance.core import evidence
from vllm_conformance.engine.http.calls import Reply
from vllm_conformance.engine.http.client import Unrest
from vllm_conformance.oracle.assertions import require

# A stall is longer than this multiple of the repeats, plus these seconds, on a quiet host.
RATIO, FLOOR_SECONDS = 3.0, 0.25


@dataclass(frozen=True)
class Timing:
    what: str
    first: float
    repeat: float
    limit: float

    @classmethod
    def of(cls, what: str, servings: Sequence[tuple[Reply, Unrest]]) -> Timing:
        """The limit grows as far as the hosts were disturbed during the first serving."""
        (reply, unrest), *repeats = servings
        repeat = statistics.median(each.seconds for each, _ in repeats)
        worsened = max(1.0, unrest.crowding / statistics.median(each.crowding for _, each in repeats))
        return cls(what, reply.seconds, repeat, RATIO * repeat * worsened + FLOOR_SECONDS + 2 * unrest.pause)


def assert_no_stall(timings: Sequence[Timing], headline: str) -> None:
    evidence.witness("requests were timed", timings)
    for timing in timings:
        evidence.measure("first request / limit", timing.first / timing.limit)
        if RATIO * timing.repeat + FLOOR_SECONDS < timing.first <= timing.limit:
            evidence.note(f"{timing.what} took {timing.first:.2f} s while the host was busy, so it is not judged")
    stalls = [
        f"{each.what.capitalize()} took {each.first:.2f} s, and its repeats {each.repeat:.2f} s; "
        f"the limit is {each.limit:.2f} s."
        for each in timings
        if each.first > each.limit
    ]
    require(not stalls, headline, "The engine is wrong: it did work while serving that belongs in warmup.", *stalls[:6])
