"""Holds an engine to itself, where there is no reference to say what rounding explains."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from vllm_conformance.core.evidence import measure, witness
from vllm_conformance.core.traffic import Completion
from vllm_conformance.oracle.assertions import require

# For the median change in a token's logprob. The median, as a router that nearly ties moves a few by far more.
LIMITS = {"bfloat16": 0.15, "float16": 0.03, "float32": 0.003}
FEWEST_POSITIONS = 12


def assert_agrees_with_itself(served: Sequence[Completion], again: Sequence[Completion], dtype: str) -> None:
    """Each of `again` had the prompt and the output of its counterpart as its prompt."""
    limit, spreads = LIMITS[dtype], []
    for one, other in zip(served, again, strict=True):
        assert one.logprobs and other.prompt_logprobs
        whole, start = other.prompt_logprobs.values[:, 0], len(one.request.prompt) - 1
        parts = {"decode": one.logprobs.values[:, 0] - whole[start:]}
        if one.prompt_logprobs and start >= FEWEST_POSITIONS:
            parts["prompt"] = one.prompt_logprobs.values[:, 0] - whole[:start]
            # A fault at a chunk's edge leaves most of a prompt right.
            parts["end of the prompt"] = parts["prompt"][-FEWEST_POSITIONS:]
        for part, changes in parts.items():
            error = float(np.median(np.nan_to_num(abs(changes), nan=np.inf)))
            measure("error / limit", error / limit)
            require(
                error <= limit,
                "The engine disagrees with itself.",
                f"The engine is wrong: in the {part} of {one}, logprobs move by {error:.3g} when it is served alone; "
                f"the limit is {limit}.",
            )
        spreads.append(whole.std())
    witness("some tokens were much likelier than others", max(spreads) > 4 * limit)
