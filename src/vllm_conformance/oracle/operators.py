"""Holds an operator's results to fp64, by the error that plain arithmetic makes in the same dtype."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from vllm_conformance.core import evidence
from vllm_conformance.core.facts import Sampled
from vllm_conformance.oracle.assertions import POSITION_LIMIT, require


def assert_operator_right(samples: Sequence[Sampled]) -> None:
    evidence.witness("the operator was called", samples)
    evidence.measure("calls", len(samples))
    evidence.note(f"ran {', '.join(sorted({sample.operator for sample in samples}))}")
    wrong = [(np.inf, f"{sample.what}: the result {sample.fault}.") for sample in samples if sample.fault]
    for sample in (sample for sample in samples if len(sample.errors)):
        times = sample.errors / sample.noise.clip(1e-30)
        evidence.measure("row error / limit", min(1e9, times.max() / POSITION_LIMIT))
        if bad := int((times > POSITION_LIMIT).sum()):
            worst = f"row {times.argmax()} by {times.max():.3g} times the noise"
            wrong.append(
                (times.max(), f"{sample.what}: {bad} of {len(times)} rows are off, {worst} ({sample.operator}).")
            )
    require(
        not wrong,
        "The operator's result differs from the reference.",
        f"It is wrong in {len(wrong)} of {len(samples)} calls. A row may have {POSITION_LIMIT:g} times the noise.",
        *(line for _, line in sorted(wrong, reverse=True)[:6]),
    )
