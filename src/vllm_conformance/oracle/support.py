"""Which tokens a request may draw, when each logit is known only to lie in an interval."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vllm_conformance.core.traffic import Floats, Ints, Request

Mask = NDArray[np.bool_]
# Room for rounding in the engine's cumulative sum.
MASS_SLACK = 1e-4


@dataclass(frozen=True)
class Intervals:
    """The engine's processed logits, a row a position: the best estimate, and bounds either side."""

    low: Floats
    middle: Floats
    high: Floats


def ruled_out(logits: Intervals, request: Request, tokens: Ints) -> Mask:
    """For each position, whether no logits within the intervals allow its token."""
    own = np.take_along_axis(logits.high, tokens[:, None], axis=1)
    if request.temperature == 0:
        losing: Mask = (own[:, 0] < logits.low.max(axis=1)) | np.isneginf(own[:, 0])
        return losing
    sure, possible = _before_top_p(logits, request)
    outside: Mask = ~np.take_along_axis(possible, tokens[:, None], axis=1)[:, 0]
    if request.top_p < 1:
        light, heavy = _weights(logits, request)
        better = sure & (logits.low > own)
        above, rest = (light * better).sum(axis=1), (heavy * (possible & ~better)).sum(axis=1)
        outside |= above > (request.top_p + MASS_SLACK) * (above + rest)
    return outside


def surely_allowed(logits: Intervals, request: Request) -> Mask:
    """The tokens that all logits within the intervals allow a sampled request."""
    sure, possible = _before_top_p(logits, request)
    if request.top_p == 1:
        return sure
    light, heavy = _weights(logits, request)
    order = np.argsort(-logits.middle, axis=1)
    most, least = (np.take_along_axis(mass, order, axis=1) for mass in (heavy * possible, light * sure))
    above = most.cumsum(axis=1) - most
    rest = least[:, ::-1].cumsum(axis=1)[:, ::-1]
    inside = np.empty_like(sure)
    np.put_along_axis(inside, order, above < (request.top_p - MASS_SLACK) * (above + rest), axis=1)
    # A token that one outside the nucleus may overtake is not sure of its place.
    allowed: Mask = sure & inside & (logits.low > np.where(inside, -np.inf, logits.high).max(axis=1, keepdims=True))
    return allowed


def _before_top_p(logits: Intervals, request: Request) -> tuple[Mask, Mask]:
    """The tokens that surely pass min-p and top-k, and those that may."""
    low, high = logits.low, logits.high
    sure, possible = np.isfinite(low), np.isfinite(high)
    if request.min_p > 0:
        reach = request.temperature * np.log(request.min_p)
        sure &= low >= high.max(axis=1, keepdims=True) + reach
        possible &= high >= low.max(axis=1, keepdims=True) + reach
    if 0 < request.top_k < low.shape[1]:
        sure &= low > _largest(high, request.top_k + 1)
        possible &= high >= _largest(low, request.top_k)
    return sure, possible


def _largest(values: Floats, rank: int) -> Floats:
    return np.partition(values, -rank, axis=1)[:, -rank, None]


def _weights(logits: Intervals, request: Request) -> tuple[Floats, Floats]:
    top = logits.high.max(axis=1, keepdims=True).astype(np.float64)
    return np.exp((logits.low - top) / request.temperature), np.exp((logits.high - top) / request.temperature)
