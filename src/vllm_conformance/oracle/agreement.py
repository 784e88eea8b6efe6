"""Compares two runs of the same requests with each other."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from vllm_conformance.core import evidence
from vllm_conformance.core.traffic import Completion, Floats, Logprobs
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


def shared_length(one: Completion, other: Completion) -> int:
    """How many output positions have the same context in both: up to and with the first differing token."""
    pairs = enumerate(zip(one.tokens, other.tokens, strict=False))
    return next((at + 1 for at, (ours, theirs) in pairs if ours != theirs), min(len(one.tokens), len(other.tokens)))


def _distance(one: Logprobs, other: Logprobs, positions: int) -> Floats:
    """RMS over the tokens that both report; zero where they share none."""
    same = (one.ids[:positions, :, None] == other.ids[:positions, None, :]) & (one.ids[:positions, :, None] >= 0)
    gaps = np.where(same, one.values[:positions, :, None] - other.values[:positions, None, :], 0)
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
    parted, positions, expected, examples = 0, 0, 0.0, []
    for ours, theirs in zip(first, second, strict=True):
        one, other = ours.completion, theirs.completion
        shared = shared_length(one, other)
        positions += shared
        noise = ours.noise[:shared]
        if one.logprobs and other.logprobs:
            noise = _distance(one.logprobs, other.logprobs, shared)
        expected += float(np.minimum(1, FLIPS_PER_NOISE * noise / one.request.temperature).sum())
        if one.tokens != other.tokens:
            parted += 1
            examples.append(f"{one} gave {one.tokens[:shared]}, then {other.tokens[:shared]}")
            require(noise[-1] > 0, "A seeded request did not repeat.", f"From identical logprobs, {examples[-1]}.")

    evidence.measure("seeded requests that parted", parted)
    require(
        parted <= expected or tail_chance(parted, expected, positions) >= COUNT_FALSE_ALARMS,
        "A seeded request did not repeat.",
        f"{parted} of {len(first)} seeded requests gave other tokens; rounding explains about {expected:.0f}.",
        *examples[:1],
    )


def witness_first_tokens_differ(what: str, one: Audited, other: Audited) -> None:
    """Two prompts give logprobs so far apart that serving one for the other would pass the bound."""
    ours, theirs = one.completion.logprobs, other.completion.logprobs
    assert ours and theirs and one.decode
    shares_few = 2 * len(set(ours.ids[0]) & set(theirs.ids[0])) < ours.ids.shape[1]
    evidence.witness(what, shares_few or _distance(ours, theirs, 1)[0] > POSITION_LIMIT * one.decode.noise.max())
