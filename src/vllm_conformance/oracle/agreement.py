"""Compares two runs of the same requests with each other."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from vllm_conformance.core import evidence
from vllm_conformance.core.traffic import MASKED, Completion, Floats, Logprobs
from vllm_conformance.oracle.assertions import (
    PHASES,
    POSITION_LIMIT,
    Audit,
    Phase,
    errors_in,
    excess,
    require,
    within_bound,
)
from vllm_conformance.oracle.audit import Audited, Errors, rms
from vllm_conformance.oracle.distribution import COUNT_FALSE_ALARMS, tail_chance

# Rounding moves a draw to another token at most about this often, per unit of scaled logit noise.
FLIPS_PER_NOISE = 3.0
MOST_SEEDED_ROUNDS = 8
NOT_REPEATED = "A seeded request did not repeat."


def shared_length(one: Completion, other: Completion) -> int:
    """How many output positions have the same context in both: up to and with the first differing token."""
    pairs = enumerate(zip(one.tokens, other.tokens, strict=False))
    return next((at + 1 for at, (ours, theirs) in pairs if ours != theirs), min(len(one.tokens), len(other.tokens)))


def _distance(one: Logprobs, other: Logprobs, positions: int) -> Floats:
    """RMS over the tokens that both report; zero where they share none."""
    same = (one.ids[:positions, :, None] == other.ids[:positions, None, :]) & (one.ids[:positions, :, None] >= 0)
    ours, theirs = one.values[:positions, :, None].clip(MASKED), other.values[:positions, None, :].clip(MASKED)
    same &= (ours > MASKED) & (theirs > MASKED)
    gaps = np.where(same, ours - theirs, 0)
    distance: Floats = np.sqrt(np.square(gaps).sum(axis=(1, 2)) / same.sum(axis=(1, 2)).clip(1))
    return distance


def _between(ours: Audited, theirs: Audited, phase: Phase) -> Errors:
    one, other = ours.completion, theirs.completion
    pair = (one.prompt_logprobs, other.prompt_logprobs) if phase == "prompt" else (one.logprobs, other.logprobs)
    assert pair[0] and pair[1]
    positions = len(pair[0].ids) if phase == "prompt" else shared_length(one, other)
    # Each of the two carries the noise once.
    own = getattr(ours, phase)
    distance = _distance(pair[0], pair[1], positions)
    distance = distance if own.leeway is None else (distance - own.leeway[:positions]).clip(0)
    return Errors(distance, own.noise[:positions] * np.sqrt(2), own.counts[:positions])


def assert_agrees_with_baseline(audit: Audit, baseline: Audit, mode: str, baseline_mode: str) -> None:
    evidence.witness("both modes gave logprobs", errors_in(audit, "decode") and errors_in(baseline, "decode"))
    for phase in (phase for phase in PHASES if errors_in(audit, phase)):
        ours, theirs = errors_in(audit, phase), errors_in(baseline, phase)
        # The baseline's error is the yardstick, unless it happens to lie below the dtype's noise.
        floor = np.concatenate([errors.engine for _, errors in theirs])
        against_baseline = [
            (completion, replace(errors, noise=np.maximum(errors.noise, rms(floor)))) for completion, errors in ours
        ]
        direct = [
            (one.completion, _between(one, other, phase))
            for one, other in zip(audit, baseline, strict=True)
            if getattr(one, phase)
        ]
        wrong = [name for name, rows in ((mode, ours), (baseline_mode, theirs)) if not within_bound(rows, phase)]
        lines = []
        if baseline_mode not in wrong:  # A fault's error is no yardstick.
            lines += excess(against_baseline, phase, f"{baseline_mode}'s error against the reference")
        lines += excess(direct, phase, "the distance that rounding explains")
        verdict = f"By the reference, the wrong one is {' and '.join(wrong) or 'neither alone'}."
        require(not lines, f"The mode's logprobs differ from {baseline_mode}'s.", verdict, *lines)


def assert_seeds_repeat(first: Audit, second: Audit) -> None:
    """Entries pair up in order. Tokens may part only as often as a difference in rounding explains."""
    _judge_partings(first, second)


def assert_seeds_keep_repeating(serve: Callable[[int], Sequence[Audit]]) -> None:
    """`serve` takes a round's number, and gives several servings of new seeded requests, each to repeat the first.

    One round can be too small to tell a seed that is lost in some rows from rounding.
    """
    rounds = []
    for number in range(MOST_SEEDED_ROUNDS):
        rounds.append(serve(number))
        first, *others = ([*chain(*serving)] for serving in zip(*rounds, strict=True))
        if max(_judge_partings(first, other) for other in others) <= 0:
            return


def _judge_partings(first: Audit, second: Audit) -> float:
    """How many more requests parted than were due. It fails if that is beyond chance."""
    pairs = list(zip(first, second, strict=True))
    odds = [_odds_of_parting(*pair) for pair in pairs]
    parted: list[tuple[int, str]] = []
    for (ours, theirs), own in zip(pairs, odds, strict=True):
        one, other, shared = ours.completion, theirs.completion, len(own)
        if one.tokens != other.tokens:
            parted.append((shared, example := f"{one} gave {one.tokens[:shared]}, then {other.tokens[:shared]}"))
            require(own[-1] > 0, NOT_REPEATED, f"From identical logprobs, {example}.")
    evidence.measure("seeded requests that parted", len(parted))

    def surplus(within: int, what: str) -> float:
        examples = [example for shared, example in parted if shared <= within]
        count, due = len(examples), sum(float(own[:within].sum()) for own in odds)
        require(
            count <= due or tail_chance(count, due, sum(len(own[:within]) for own in odds)) >= COUNT_FALSE_ALARMS,
            NOT_REPEATED,
            f"{count} of {len(pairs)} seeded requests gave {what}; rounding explains about {due:.0f}.",
            *examples[:1],
        )
        return count - due

    # A lost seed shows at once, and what the other requests' later tokens are allowed would hide it.
    return max(surplus(max(map(len, odds), default=0), "other tokens"), surplus(1, "another first token"))


def _odds_of_parting(ours: Audited, theirs: Audited) -> Floats:
    """By rounding alone, at each position that has the same context in both."""
    one, other = ours.completion, theirs.completion
    shared = shared_length(one, other)
    noise = _distance(one.logprobs, other.logprobs, shared) if one.logprobs and other.logprobs else ours.noise[:shared]
    odds: Floats = np.minimum(1, FLIPS_PER_NOISE * noise / one.request.temperature)
    return odds


def witness_first_tokens_differ(what: str, one: Audited, other: Audited) -> None:
    """Two prompts give logprobs so far apart that serving one for the other would pass the bound."""
    ours, theirs = one.completion.logprobs, other.completion.logprobs
    assert ours and theirs and one.decode
    shares_few = 2 * len(set(ours.ids[0]) & set(theirs.ids[0])) < ours.ids.shape[1]
    evidence.witness(what, shares_few or _distance(ours, theirs, 1)[0] > POSITION_LIMIT * one.decode.noise.max())
