"""What `explain` found, as a report keeps it and as a reader is told it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import Literal

import msgspec

from vllm_conformance.core.places import INTRODUCTION

Effect = Literal["cures", "no change", "fails otherwise", "not available"]
NO_MODULE = "no wrong module was found"
_SAID = {
    "cures": "The fault goes away with",
    "no change": "It stays with",
    "fails otherwise": "The engine fails in another way with",
    "not available": "These could not be tried",
}


class Switch(msgspec.Struct):
    name: str
    effect: Effect


class Culprit(msgspec.Struct):
    name: str
    class_name: str
    operator: str
    rank: int = 0
    request: int = 0
    step: int = 0
    rows: list[int] = []
    positions: list[int] = []
    heads: list[int] = []
    times_noise: float = 0


class Explanation(msgspec.Struct):
    case: str
    # How the smallest traffic fails, and a line for each of its requests.
    failure: str = ""
    traffic: list[str] = []
    switches: list[Switch] = []
    culprit: Culprit | None = None
    # Where the culprit's tensors are, from the report's folder.
    tensors: str = ""
    # The largest error over its limit at the points that were compared: by layer, and in all.
    error_by_layer: list[float] = []
    points: int = 0
    worst: float = 0
    frame: str = ""
    # Why no module is named.
    left: str = ""
    # The case called an operator by itself, and `tensors` holds that call.
    is_call: bool = False

    def lines(self) -> list[str]:
        lines = ["Smallest traffic:", *(f"  {line}" for line in self.traffic)] if self.traffic else []
        lines += self.failure.splitlines()[:3]
        for effect, words in _SAID.items():
            names = [switch.name for switch in self.switches if switch.effect == effect]
            lines += [f"{words}: {'; '.join(names)}."] if names else []
        lines += [f"{INTRODUCTION} {self.frame}."] if self.frame else []
        lines += [f"The call, its inputs and any expected output are in {self.tensors}."] if self.is_call else []
        if not (culprit := self.culprit):
            return [*lines, *filter(None, [self.left]), NO_MODULE]
        lines.append(f"The module is a {culprit.class_name}, and runs {culprit.operator}.")
        if culprit.positions:
            heads = f", in heads {_ranges(culprit.heads)}" if culprit.heads else ""
            lines += [
                f"On its own input, it is off by up to {culprit.times_noise:.0f} times the noise{heads}.",
                f"It is wrong at positions {_ranges(culprit.positions)} of request {culprit.request}: "
                f"first on rank {culprit.rank}, in step {culprit.step}, in rows {_ranges(culprit.rows)}.",
                f"Its input, and the expected and the actual output, are in {self.tensors}.",
            ]
        return [*lines, f"first wrong module: {culprit.name}"]


def _ranges(numbers: Sequence[int], most: int = 6) -> str:
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    spelt = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(spelt[:most]) + (" and more" if len(spelt) > most else "")
