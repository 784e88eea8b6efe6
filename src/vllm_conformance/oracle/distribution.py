"""Tests that sampled tokens follow the reference's distribution.

Every position has a distribution of its own, so each statistic is a sum of terms of known mean and variance.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from vllm_conformance.core.traffic import Floats, Ints, Request
from vllm_conformance.oracle.support import Intervals, surely_allowed

# Standard deviations; a right sampler passes them 6 times in 10 million.
TILT_LIMIT = 5.0
# A tilt this much beyond the limit is seen 99 times in 100.
POWER_MARGIN = 2.33
COUNT_FALSE_ALARMS = 1e-7
FIRST_RANKS = (1, 2, 4, 8, 16, 32, 64, 128)
GROUPS = (*(f"from rank {rank + 1} on" for rank in FIRST_RANKS), "at the edge of the support")


def _per_group() -> Floats:
    return np.zeros(len(GROUPS))


@dataclass
class Tally:
    draws: int = 0
    # The drawn tokens' scaled logits less their expectations, summed; and the variance of that sum.
    tilt: float = 0.0
    information: float = 0.0
    drawn: Floats = field(default_factory=_per_group)
    expected: Floats = field(default_factory=_per_group)

    def __add__(self, other: Tally) -> Tally:
        return Tally(**{name: value + vars(other)[name] for name, value in vars(self).items()})

    @property
    def deviations(self) -> float:
        """Positive if the draws are too cold, negative if too hot."""
        return self.tilt / math.sqrt(self.information) if self.information else 0.0

    @property
    def temperature_error_seen(self) -> float:
        """The smallest relative error in temperature that the tilt shows 99 times in 100."""
        shift = (TILT_LIMIT + POWER_MARGIN) / math.sqrt(self.information or 1e-9)
        return shift / (1 - shift) if shift < 1 else math.inf

    def fault(self) -> str | None:
        # The normal limit needs enough terms; short tallies are left to the counts, whose bound is exact.
        if self.information > 100 and abs(self.deviations) > TILT_LIMIT:
            return (
                f"{self.draws} draws are too {'cold' if self.tilt > 0 else 'hot'} by {abs(self.deviations):.1f} "
                f"standard deviations (limit {TILT_LIMIT:g}), as if the logits were scaled by "
                f"{1 + self.tilt / self.information:.3f}"
            )
        for group, drawn, expected in zip(GROUPS, self.drawn, self.expected, strict=True):
            if (chance := tail_chance(drawn, expected, self.draws)) < COUNT_FALSE_ALARMS:
                return (
                    f"{drawn:.0f} of {self.draws} draws fell {group}, where {expected:.0f} were expected: "
                    f"a chance of {chance:.1g} (limit {COUNT_FALSE_ALARMS:g})"
                )
        return None


def tail_chance(count: float, expected: float, trials: int) -> float:
    """Hoeffding's bound on the chance that independent events, of any odds, stray this far from their mean."""
    sides = ((count, expected), (trials - count, trials - expected))
    return 2 * math.exp(-sum(seen * math.log(seen / max(due, 1e-6)) for seen, due in sides if seen > 0))


def tally(logits: Intervals, request: Request, tokens: Ints) -> Tally:
    """Counts the draws among tokens that are surely allowed, whose odds do not depend on the doubtful ones."""
    allowed = surely_allowed(logits, request)
    counted = allowed[np.arange(len(tokens)), tokens]
    allowed, tokens = allowed[counted], tokens[counted]
    if not len(tokens):
        return Tally()
    rows = np.arange(len(tokens))
    scaled = np.where(allowed, logits.middle[counted] / request.temperature, -np.inf)
    own = scaled[rows, tokens]
    ranked = -np.sort(-scaled, axis=1)
    own, ranked = own - ranked[:, 0], ranked - ranked[:, :1]
    odds = np.exp(ranked, dtype=np.float64)
    odds /= odds.sum(axis=1, keepdims=True)
    finite = np.where(odds > 0, ranked, 0)
    mean = (odds * finite).sum(axis=1)

    # Groups are bounded by value, not by index, so that tied logits fall on the same side.
    last = allowed.sum(axis=1) - 1
    ceilings = [np.where(rank <= last, ranked[rows, np.minimum(rank, last)], -np.inf) for rank in FIRST_RANKS]
    ceilings.append(ranked[rows, last])
    chances = np.stack([(odds * (ranked <= ceiling[:, None])).sum(axis=1) for ceiling in ceilings])
    return Tally(
        draws=len(tokens),
        tilt=float((own - mean).sum()),
        information=float(((odds * finite**2).sum(axis=1) - mean**2).sum()),
        drawn=np.array([float((own <= ceiling).sum()) for ceiling in ceilings]),
        expected=chances.sum(axis=1),
    )
