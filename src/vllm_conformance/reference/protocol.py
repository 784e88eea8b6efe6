"""What the host reference is asked, and what it answers."""

from __future__ import annotations

from dataclasses import dataclass

from vllm_conformance.core.traffic import Floats, Ints


@dataclass(frozen=True)
class Passage:
    prompt: tuple[int, ...]
    output: tuple[int, ...]
    # For each prompt position after the first, the tokens to score there. Whole rows would not fit in memory.
    prompt_ids: Ints | None = None
    adapter_seed: int | None = None


@dataclass(frozen=True)
class Score:
    """`exact` is from fp32. `rounded` differs from it by as much as the cell's dtype honestly would."""

    exact: Floats
    rounded: Floats


@dataclass(frozen=True)
class Scores:
    # Logits over the vocabulary, a row for each output token.
    output: Score
    # Logprobs of `prompt_ids`.
    prompt: Score | None
