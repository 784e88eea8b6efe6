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
    # It grows as far as this host was disturbed during the first serving.
    limit: float
    # How much longer the server took to say that it was healthy during one repeat than during another.
    hiccup: float

    @classmethod
    def of(cls, what: str, servings: Sequence[tuple[Reply, Unrest]]) -> Timing:
        (reply, unrest), *repeats = servings
        repeat = statistics.median(each.seconds for each, _ in repeats)
        worsened = max(1.0, unrest.crowding / statistics.median(each.crowding for _, each in repeats))
        limit = RATIO * repeat * worsened + FLOOR_SECONDS + 2 * unrest.own_pause
        pauses = [each.server_pause for _, each in repeats]
        return cls(what, reply.seconds, repeat, limit, max(pauses) - min(pauses))


def assert_no_stall(timings: Sequence[Timing], control: Sequence[Timing], headline: str) -> None:
    """A server that has hiccups in the `control`, where nothing was new to it, may have one in a first request too."""
    evidence.witness("requests were timed", timings)
    hiccup = max(each.hiccup for each in control)
    evidence.measure("longest hiccup of the server in seconds", hiccup)
    stalls = []
    for each in timings:
        limit = each.limit + hiccup
        evidence.measure("first request / limit", each.first / limit)
        if each.first > limit:
            took = f"took {each.first:.2f} s, and its repeats {each.repeat:.2f} s"
            stalls.append(f"{each.what.capitalize()} {took}; the limit is {limit:.2f} s.")
        elif each.first > RATIO * each.repeat + FLOOR_SECONDS:
            evidence.note(f"{each.what} took {each.first:.2f} s, which a busy host explains")
    require(not stalls, headline, "The engine is wrong: it did work while serving that belongs in warmup.", *stalls[:6])
