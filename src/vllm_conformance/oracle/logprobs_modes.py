"""Follows vLLM's `logprobs_mode`, by turning what an engine reports into the raw logprobs that it stands for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vllm_conformance.core.traffic import MASKED, Completion, Floats, Logprobs, Request
from vllm_conformance.oracle.processing import log_softmax, process
from vllm_conformance.reference.protocol import Scores

RAW = "raw_logprobs"
MODES = (RAW, "raw_logits", "processed_logprobs", "processed_logits")
# Rounding can move all the logits of a position together, which no logprob would show.
COMMON_SHIFT = 0.5
# The error of a token that the request rules out, and that is reported as if it did not.
NOT_MASKED = 100.0


def may_mask(request: Request, mode: str) -> bool:
    return bool(request.structured_outputs) or mode.startswith("processed")


def as_raw(completion: Completion, scores: Scores, mode: str, eos: Sequence[int]) -> tuple[Completion, bool]:
    """Also says whether the reported tokens are still the likeliest by their raw logprobs."""
    request, exact, reported = completion.request, scores.output.exact, completion.logprobs
    if mode.endswith("logits") and scores.prompt and (of_prompt := completion.prompt_logprobs):
        due = scores.prompt.exact[:, : of_prompt.ids.shape[1]]
        shift = np.mean(of_prompt.values - due, axis=1, keepdims=True, where=of_prompt.ids >= 0)
        completion = replace(completion, prompt_logprobs=Logprobs(of_prompt.ids, of_prompt.values - shift))
    if not reported or (mode == RAW and not request.structured_outputs):
        return completion, True

    processed, temperature, stretch = exact, 1.0, 1.0
    # vLLM applies a constraint before it takes logprobs of any kind.
    is_cut = bool(request.structured_outputs)
    if mode.startswith("processed"):
        processed, temperature = process(exact, request, completion.tokens, eos), request.temperature or 1.0
        # The penalty scales a logit's rounding too.
        stretch = max(request.repetition_penalty, 1 / request.repetition_penalty)
        is_cut |= bool(request.temperature and (request.top_k > 0 or request.top_p < 1 or request.min_p))
    is_ranked = not is_cut and np.array_equal(processed, exact)
    if is_ranked and temperature == 1 and mode.endswith("logprobs"):
        return completion, True

    ids = np.where(reported.values > MASKED, reported.ids, -1)

    def at_ids(values: Floats) -> Floats:
        return np.take_along_axis(values, ids, axis=1)

    due = at_ids(processed / temperature if mode.endswith("logits") else log_softmax(processed / temperature))
    errors = np.where(np.isfinite(due), (reported.values - np.nan_to_num(due, neginf=0)) * temperature, NOT_MASKED)
    # Cutting tokens off keeps the differences between the others, and no more.
    shift = np.mean(errors, axis=1, keepdims=True, where=ids >= 0)
    errors -= shift if is_cut else shift.clip(-COMMON_SHIFT, COMMON_SHIFT)
    values = np.where(ids >= 0, at_ids(log_softmax(exact)) + errors / stretch, np.nan)
    return replace(completion, logprobs=Logprobs(ids, values)), is_ranked
