"""What a request's settings do to the logits before a token is drawn: the suite's own arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum

import numpy as np

from vllm_conformance.core.traffic import Floats, Ints, Request


class Mistake(Enum):
    """A wrong rule. A workload proves something only if such a rule would have chosen another token."""

    NO_PROCESSING = "ignoring the settings"
    REPETITION_SKIPS_PROMPT = "leaving the prompt out of the repetition penalty"
    REPETITION_SKIPS_OUTPUT = "leaving the output out of the repetition penalty"
    REPETITION_ALWAYS_DIVIDES = "dividing negative logits by the repetition penalty"
    REPETITION_ALWAYS_MULTIPLIES = "multiplying positive logits by the repetition penalty"
    PROMPT_IS_COUNTED = "counting the prompt in the presence and frequency penalties"
    PRESENCE_GROWS = "scaling the presence penalty by the count"
    FREQUENCY_IS_FLAT = "applying the frequency penalty only once"
    PADS_WITH_FIRST = "padding histories with the first token id"
    PADS_WITH_LAST = "padding histories with the last token id"


def log_softmax(logits: Floats) -> Floats:
    shifted = logits - logits.max(axis=1, keepdims=True)
    logprobs: Floats = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return logprobs


def process(
    logits: Floats,
    request: Request,
    output: Sequence[int],
    eos: Sequence[int],
    mistake: Mistake | None = None,
) -> Floats:
    """Row `i` of `logits` chooses `output[i]`. A larger logit never gives a smaller result."""
    if mistake is Mistake.NO_PROCESSING:
        return logits
    result = _restrict(logits, request, output, eos)
    if request.repetition_penalty != 1 or request.presence_penalty or request.frequency_penalty:
        # A real vocabulary is a thousand times as large as the part that a penalty can reach.
        reached = np.unique([0, *request.prompt, *output, logits.shape[1] - 1])
        result[:, reached] = _penalise(result[:, reached], reached, request, output, mistake)
    return result


def _restrict(logits: Floats, request: Request, output: Sequence[int], eos: Sequence[int]) -> Floats:
    result = logits.copy()
    if request.allowed_token_ids:
        allowed = list(request.allowed_token_ids)
        result[:] = -np.inf
        result[:, allowed] = logits[:, allowed]
    # vLLM is sent a mapping, so of two biases for one token the last counts.
    for token, bias in dict(request.logit_bias).items():
        result[:, token] += bias
    result[: request.min_tokens, [*eos, *request.stop_token_ids]] = -np.inf
    for *lead, last in request.bad_words:
        for position in range(len(lead), len(output)):
            if list(output[position - len(lead) : position]) == lead:
                result[position, last] = -np.inf
    return result


def _penalise(logits: Floats, ids: Ints, request: Request, output: Sequence[int], mistake: Mistake | None) -> Floats:
    """`logits` has a column for each of `ids`, which are in order."""
    penalty = request.repetition_penalty
    counts = np.zeros(logits.shape, np.float32)
    counts[np.arange(1, len(output)), ids.searchsorted(output[:-1])] = 1
    counts = counts.cumsum(axis=0)
    in_prompt = np.bincount(ids.searchsorted(request.prompt), minlength=len(ids)).astype(np.float32)
    in_prompt *= not request.embeddings  # The engine never learns those tokens.
    if mistake in (Mistake.PADS_WITH_FIRST, Mistake.PADS_WITH_LAST):
        counts[:, 0 if mistake is Mistake.PADS_WITH_FIRST else -1] += 1

    repeated = (counts > 0) & (mistake is not Mistake.REPETITION_SKIPS_OUTPUT)
    repeated |= (in_prompt > 0) & (mistake is not Mistake.REPETITION_SKIPS_PROMPT)
    divides = (logits > 0) | (mistake is Mistake.REPETITION_ALWAYS_DIVIDES)
    divides &= mistake is not Mistake.REPETITION_ALWAYS_MULTIPLIES
    logits = np.where(repeated, np.where(divides, logits / penalty, logits * penalty), logits)

    if mistake is Mistake.PROMPT_IS_COUNTED:
        counts += in_prompt
    presence = counts if mistake is Mistake.PRESENCE_GROWS else counts > 0
    frequency = counts > 0 if mistake is Mistake.FREQUENCY_IS_FLAT else counts
    penalised: Floats = logits - request.presence_penalty * presence - request.frequency_penalty * frequency
    return penalised
