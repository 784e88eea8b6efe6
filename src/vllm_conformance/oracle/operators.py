"""Holds an operator's results to fp64, by the error that plain arithmetic makes in the same dtype."""

from __future__ import annotations

from collections.abc import Sequence

from vllm_conformance.core import evidence
from vllm_conformance.core.facts import Sampled
from vllm_conformance.core.traffic import Floats
from vllm_conformance.oracle.assertions import POSITION_LIMIT, require


def assert_operator_right(samples: Sequence[Sampled]) -> None:
    evidence.witness("the operator was called", samples)
    evidence.measure("calls", len(samples))
    evidence.note(f"ran {', '.join(sorted({sample.operator for sample in samples}))}")
    for sample in (sample for sample in samples if len(sample.errors)):
        evidence.measure("row error / limit", min(1e9, times_noise(sample).max() / POSITION_LIMIT))
    wrong = sorted(filter(is_wrong, samples), key=lambda sample: -times_noise(sample).max(initial=0))
    if wrong:
        evidence.measure("share of calls that are wrong", len(wrong) / len(samples))
        require(
            False,
            "The operator's result differs from the reference.",
            f"It is wrong in {len(wrong)} of {len(samples)} calls. A row may have {POSITION_LIMIT:g} times the noise.",
            *map(_described, wrong[:6]),
            culprits=(sample.layer for sample in wrong),
            place=wrong[0].operator,
        )


def times_noise(sample: Sampled) -> Floats:
    times: Floats = sample.errors / sample.noise.clip(1e-30)
    return times


def is_wrong(sample: Sampled) -> bool:
    return bool(sample.fault or (times_noise(sample) > POSITION_LIMIT).any())


def _described(sample: Sampled) -> str:
    if sample.fault:
        return f"{sample.what}: the result {sample.fault}."
    times = times_noise(sample)
    worst = f"row {times.argmax()} by {times.max():.3g} times the noise"
    return f"{sample.what}: {(times > POSITION_LIMIT).sum()} of {len(times)} rows are off, {worst} ({sample.operator})."
