"""Beam search on the reference, with room for rounding at each cut."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from vllm_conformance.oracle.audit import DOUBT, rms
from vllm_conformance.oracle.reference import Reference

Beam = tuple[int, ...]


@dataclass(frozen=True)
class Beams:
    # The beams that every right search returns, and the score of each that some right search may return.
    sure: set[Beam]
    possible: dict[Beam, float]
    # Scores that lie closer than this may come in either order.
    doubt: float

    def fault(self, returned: list[Beam]) -> str | None:
        if len(set(returned)) < len(returned):
            return "holds a beam twice"
        if strays := [beam for beam in returned if beam not in self.possible]:
            return f"holds the beam {strays[0]}, which better ones push out"
        if lost := self.sure - set(returned):
            return f"lacks the beam {min(lost)}"
        if np.any(np.diff([self.possible[beam] for beam in returned]) > self.doubt):
            return "does not put its best beam first"
        return None


def search_beams(reference: Reference, prompt: tuple[int, ...], width: int, depth: int) -> Beams:
    beams, variance = Beams({()}, {(): 0.0}, 0.0), 0.0
    for _ in range(depth):
        exact, rounded = reference.next_logprobs([prompt + beam for beam in beams.possible])
        likeliest = np.argsort(-exact, axis=1)[:, : 4 * width]
        variance += float(rms(np.take_along_axis(rounded - exact, likeliest, axis=1)).max()) ** 2
        doubt = DOUBT * (2 * variance) ** 0.5
        scores = {
            (*beam, int(token)): score + float(row[token])
            for (beam, score), row, tokens in zip(beams.possible.items(), exact, likeliest, strict=True)
            for token in tokens
        }
        everyone = np.array(list(scores.values()))
        certain = np.array([score for beam, score in scores.items() if beam[:-1] in beams.sure])
        beams = Beams(
            {
                beam
                for beam, score in scores.items()
                if beam[:-1] in beams.sure and (everyone > score - doubt).sum() <= width
            },
            {beam: score for beam, score in scores.items() if (certain > score + doubt).sum() < width},
            doubt,
        )
    return beams
