"""Holds a pooling model's vectors to the reference, by the rule that logprobs are held to."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from vllm_conformance.core import evidence
from vllm_conformance.core.errors import SuiteError
from vllm_conformance.core.pooling import Pooled
from vllm_conformance.core.traffic import Floats
from vllm_conformance.oracle.assertions import (
    AVERAGE_LIMIT,
    POSITION_LIMIT,
    REQUEST_LIMIT,
    REQUEST_VALUES,
    malformed,
    require,
)
from vllm_conformance.oracle.audit import SWAP_LEEWAY, rms
from vllm_conformance.reference.protocol import Score

Judged = Sequence[tuple[Pooled, Score]]
# A classifier gives a score or two a request, so a workload needs this many for its noise to be known.
FEWEST_VALUES = 40


def assert_vectors_match(judged: Judged) -> None:
    for result, score in judged:
        if not (np.isfinite(score.exact).all() and np.isfinite(score.rounded).all()):
            raise SuiteError("The host reference is not finite, so it cannot judge the engine.", f"See {result}.")
        shape = result.values.shape
        fault = f"has the shape {shape}, not {score.exact.shape}" if shape != score.exact.shape else "is not finite"
        if shape != score.exact.shape or not np.isfinite(result.values).all():
            raise malformed(f"the result of {result} {fault}")
    evidence.witness("vectors came back", judged)
    # An activation changes the scale, and the noise with it.
    for activated in {result.request.activated for result, _ in judged}:
        lines = _excess([(result, score) for result, score in judged if result.request.activated == activated])
        require(not lines, "The engine's vectors differ from the reference.", "The engine is wrong.", *lines)


def _sizes(differences: Sequence[Floats]) -> Floats:
    return np.array([rms(each.ravel()) for each in differences])


def yardsticks(judged: Judged) -> tuple[float, Floats, Floats]:
    """The typical noise. By request, the limit, and the error that a router's near tie explains."""
    noise = _sizes([score.rounded - score.exact for _, score in judged])
    swaps = _sizes([score.exact - (score.exact if score.swapped is None else score.swapped) for _, score in judged])
    counts, typical = np.array([score.exact.size for _, score in judged]), max(float(rms(noise)), 1e-12)
    limits = np.where(counts >= REQUEST_VALUES, REQUEST_LIMIT * noise.clip(typical), POSITION_LIMIT * noise.max())
    return typical, limits, SWAP_LEEWAY * swaps


def _excess(judged: Judged) -> list[str]:
    typical, limits, leeway = yardsticks(judged)
    errors = (_sizes([result.values - score.exact for result, score in judged]) - leeway).clip(0)
    values = sum(score.exact.size for _, score in judged)
    evidence.witness("there were values enough to measure the noise on", values >= FEWEST_VALUES)
    worst = int((errors / limits).argmax())
    evidence.plot("request", "RMS error", errors.tolist(), float(limits[worst]))
    evidence.measure("RMS error", float(rms(errors)))
    evidence.measure("RMS limit", AVERAGE_LIMIT * typical)
    lines = []
    for name, where, error, limit in (
        ("average", f"{len(judged)} requests", float(rms(errors)), AVERAGE_LIMIT * typical),
        ("request", judged[worst][0], errors[worst], limits[worst]),
    ):
        evidence.measure(f"{name} error / limit", error / limit)
        if not error <= limit:
            lines.append(
                f"RMS error {error:.3g} over {where}: {error / typical:.1f} times Transformers' own error in this "
                f"dtype; the limit is {limit:.3g}."
            )
    return lines
