"""What a completion must look like before its values are worth comparing."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from vllm_conformance.core.traffic import MASKED, REFUSED, Completion, Logprobs
from vllm_conformance.oracle.logprobs_modes import RAW, may_mask


def malformation(completion: Completion, vocabulary: int, eos: Sequence[int], logprobs_mode: str = RAW) -> str | None:
    request, tokens = completion.request, completion.tokens
    if not tokens:
        return "was refused" if completion.finish_reason == REFUSED else "has no tokens"
    if completion.expanded_prompt not in (None, request.prompt):
        return f"was given other tokens for its images than the model's processor gives: {completion.expanded_prompt}"
    if not all(0 <= token < vocabulary for token in tokens):
        return f"has a token outside the vocabulary of {vocabulary}: {tokens}"
    length, reason = ending(completion, eos)
    if request.abort_after is not None and completion.finish_reason is None:
        if not request.abort_after <= len(tokens) <= length:
            return f"has {len(tokens)} tokens at its abort, and should end at {length}"
    elif (len(tokens), completion.finish_reason) != (length, reason):
        return f"ended by {completion.finish_reason!r} after {len(tokens)} tokens, not by {reason!r} after {length}"

    count = len(request.logprob_token_ids) or request.logprobs
    logprobs = completion.logprobs
    if may_mask(request, logprobs_mode) and logprobs:  # Any but the token that was chosen may be masked.
        masked = np.isneginf(logprobs.values) & (np.arange(logprobs.ids.shape[1]) > 0)
        logprobs = Logprobs(logprobs.ids, np.where(masked, MASKED, logprobs.values))
    fault = _logprobs_fault("output", logprobs, len(tokens), count, vocabulary)
    if not fault and request.logprob_token_ids and completion.logprobs:
        missing = [token for token in request.logprob_token_ids if not (completion.logprobs.ids == token).any(1).all()]
        fault = f"lacks the logprobs of tokens {missing}" if missing else None
    positions = len(request.prompt) - 1
    return fault or _logprobs_fault(
        "prompt", completion.prompt_logprobs, positions, request.prompt_logprobs, vocabulary
    )


def ending(completion: Completion, eos: Sequence[int]) -> tuple[int, str]:
    """After how many of its tokens the completion must end, and why."""
    request, tokens = completion.request, completion.tokens
    stops: list[tuple[int, ...]] = [
        (token,) for token in (*request.stop_token_ids, *(() if request.ignore_eos else eos))
    ]
    stops += request.stop
    for length in range(request.min_tokens + 1, min(len(tokens), request.max_tokens) + 1):
        if any(tokens[:length][-len(stop) :] == stop for stop in stops):
            return length, "stop"
    return request.max_tokens, "length"


def _logprobs_fault(
    part: str, logprobs: Logprobs | None, positions: int, count: int | None, vocabulary: int
) -> str | None:
    wanted = 0 if count is None else positions
    found = 0 if logprobs is None else len(logprobs.ids)
    if found != wanted:
        return f"has {part} logprobs at {found} positions, not {wanted}"
    if logprobs is None or count is None:
        return None
    present = logprobs.ids != -1
    sizes = present.sum(axis=1)
    faults = {
        "that are missing or not finite": (present & ~np.isfinite(logprobs.values)).any(axis=1),
        "for a token outside the vocabulary": ((logprobs.ids < -1) | (logprobs.ids >= vocabulary)).any(axis=1),
        f"for other than the {count} tokens asked for": (sizes < count) | (sizes > count + 1),
    }
    for fault, where in faults.items():
        if where.any():
            return f"has {part} logprobs {fault} at position {int(where.argmax())}"
    return None
