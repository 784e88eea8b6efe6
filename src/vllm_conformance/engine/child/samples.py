"""One call of an operator, and how far its result lies from the same formula in fp64."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from vllm_conformance.core.facts import Keep, Sampled
from vllm_conformance.internals import ranks

# As for logprobs, fp32 may err by this share of what bf16 does.
FP32_NOISE_SHARE = 2.0**-10
# Rounds a value that a plain implementation would keep in the dtype, between two of its steps.
Rounding = Callable[[Any], Any]


@dataclass(frozen=True)
class Sample:
    what: str
    layer: Any
    # Each result's first axis is the token.
    results: Sequence[Any]
    formula: Callable[[Rounding], Sequence[Any]]
    # What an export needs to make the call again.
    call: dict[str, Any]


def _rows(tensors: Sequence[Any]) -> Any:
    return torch.cat([each.cpu().double().flatten(1) for each in tensors], 1)


def _rms(rows: Any) -> Any:
    return rows.square().mean(1).sqrt()


def _measured(sample: Sample, dtype: Any) -> Sampled:
    narrow, share = (torch.bfloat16, FP32_NOISE_SHARE) if dtype == torch.float32 else (dtype, 1.0)
    expected, names = (
        sample.formula(lambda value: value),
        (type(sample.layer).__name__, ranks.operator_of(sample.layer)),
    )
    shapes = [[tuple(each.shape) for each in tensors] for tensors in (sample.results, expected)]
    if shapes[0] != shapes[1]:
        return Sampled(sample.what, np.zeros(0), np.zeros(0), *names, f"has shape {shapes[0]}, not {shapes[1]}")
    exact = _rows(expected)

    def error_in(kept: Any) -> Any:
        return _rms(_rows(sample.formula(lambda value: value.to(kept).double())) - exact)

    noise = torch.maximum(share * error_in(narrow), share * torch.finfo(narrow).eps / 4 * _rms(exact))
    noise = torch.maximum(noise, error_in(dtype)) if share < 1 else noise
    errors = _rms(_rows(sample.results) - exact).nan_to_num(torch.inf, torch.inf)
    return Sampled(sample.what, errors.numpy(), noise.numpy(), *names)


def measured(samples: Iterable[Sample], dtype: Any, keep: Keep | None) -> list[Sampled]:
    """With `keep`, the first wrong call is saved and no further one is made."""
    found = []
    for sample in samples:
        found.append(result := _measured(sample, dtype))
        if keep and (result.fault or (result.errors > keep.times_noise * result.noise).any()):
            verdict = {
                "expected": list(sample.formula(lambda value: value)),
                "actual": [each.cpu() for each in sample.results],
                "limits": torch.from_numpy(keep.times_noise * result.noise),
            }
            torch.save({"what": sample.what, **sample.call, **verdict}, keep.file)
            break
    return found
