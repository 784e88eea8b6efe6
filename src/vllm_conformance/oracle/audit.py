"""Reduces a completion and its reference scores to a few numbers a position, so that the scores can be dropped."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from vllm_conformance.core.errors import SuiteError
from vllm_conformance.core.traffic import Completion, Floats, Ints, Logprobs
from vllm_conformance.oracle import distribution
from vllm_conformance.oracle.grammar import Masks
from vllm_conformance.oracle.logprobs_modes import RAW, as_raw
from vllm_conformance.oracle.processing import Mistake, log_softmax, process
from vllm_conformance.oracle.support import Intervals, ruled_out
from vllm_conformance.reference.protocol import Score, Scores

# An unreported logit is taken to lie within this many times the reference's own RMS error of the reference.
DOUBT = 4.0
# A logit that the engine reported is taken as exact, but for fp32 arithmetic.
ARITHMETIC_DOUBT = 1e-3
# Noise is measured on the likeliest tokens, as they decide the choice and carry the largest rounding.
CONTENDERS = 32
NOISE_SAMPLE = 20
# A position may be off by this many times what the other side of the routers' near ties does to it.
SWAP_LEEWAY = 2.0


@dataclass(frozen=True)
class Errors:
    """RMS over the reported tokens, a value a position: the engine's error against fp32, and the reference's."""

    engine: Floats
    noise: Floats
    # How many logprobs each position has.
    counts: Ints
    # The part of each error that stretches the logits, as a wrong scale does.
    engine_stretch: Floats | None = None
    noise_stretch: Floats | None = None
    # What near ties explain, which has been taken off the engine's error.
    leeway: Floats | None = None


@dataclass(frozen=True)
class WrongChoice:
    position: int
    best: int
    # How far the chosen token's processed logit lies below the best, and how uncertain that gap is.
    gap: float
    doubt: float


@dataclass(frozen=True)
class Audited:
    completion: Completion
    prompt: Errors | None
    decode: Errors | None
    wrong_choices: tuple[WrongChoice, ...]
    # The reference's RMS logit error at each output position.
    noise: Floats
    tally: distribution.Tally
    # The mistakes that would have chosen a token which this audit rules out.
    exposes: frozenset[Mistake]

    @property
    def is_clear(self) -> bool:
        """Whether each token, by the engine's own logprobs, leads by more than rounding could take away."""
        logprobs = self.completion.logprobs
        if not logprobs or not self.completion.request.logprobs or self.completion.request.logprobs < 2:
            return False
        best, second = _ranked(logprobs, 2).values.T
        return bool((best - second > 2 * DOUBT * self.noise).all())

    def without_prompt(self) -> Audited:
        return replace(self, prompt=None)


def audit_one(
    completion: Completion,
    scores: Scores,
    eos: Sequence[int],
    mistakes: Collection[Mistake],
    masks: Masks | None = None,
    logprobs_mode: str = RAW,
) -> Audited:
    request, tokens = completion.request, np.array(completion.tokens)
    _require_finite(completion, scores)
    prompt = decode = None
    reported, is_ranked = as_raw(completion, scores, logprobs_mode, eos)
    if reported.prompt_logprobs and scores.prompt:
        prompt = _errors(reported.prompt_logprobs, scores.prompt)
    raw, noise, offset_doubt = _raw_logits(reported if is_ranked else replace(reported, logprobs=None), scores.output)
    if reported.logprobs:
        count = request.logprobs if is_ranked and not request.logprob_token_ids else None
        decode = _decode_errors(reported.logprobs, scores.output, count)

    def processed(logits: Floats, mistake: Mistake | None = None) -> Floats:
        return process(logits, request, completion.tokens, eos, mistake)

    def at_extremes(logits: Floats) -> list[Floats]:
        # Only the repetition penalty depends on the logits' common offset, which logprobs do not reveal.
        if request.repetition_penalty == 1:
            return [processed(logits)]
        # It bends where a logit is zero, so an extreme can lie there as well as at either end.
        offsets = (-offset_doubt, offset_doubt, np.clip(-logits, -offset_doubt, offset_doubt))
        return [processed(logits + offset) - offset for offset in offsets]

    logits = Intervals(
        np.minimum.reduce(at_extremes(raw.low)), processed(raw.middle), np.maximum.reduce(at_extremes(raw.high))
    )
    if masks:
        parts = ((masks.sure, logits.low), (masks.possible, logits.middle), (masks.possible, logits.high))
        logits = Intervals(*(np.where(mask, part, -np.inf) for mask, part in parts))
    wrong = (
        _wrong_choice(logits, int(at), int(tokens[at])) for at in np.flatnonzero(ruled_out(logits, request, tokens))
    )
    exposes = frozenset(
        mistake for mistake in mistakes if ruled_out(logits, request, processed(raw.middle, mistake).argmax(1)).any()
    )
    tally = distribution.tally(logits, request, tokens) if request.temperature else distribution.Tally()
    return Audited(completion, prompt, decode, tuple(wrong), noise, tally, exposes)


def _require_finite(completion: Completion, scores: Scores) -> None:
    """A comparison with NaN is false and a bound of infinity holds, so either would let any output through."""
    for phase, score in (("prompt", scores.prompt), ("output", scores.output)):
        for name, values in (("fp32", score.exact), ("16-bit", score.rounded)) if score else ():
            if len(rows := np.flatnonzero(~np.isfinite(values).all(axis=1))):
                raise SuiteError(
                    "The host reference is not finite, so it cannot judge the engine.",
                    f"Its {name} pass gave NaN or infinity at {phase} position {rows[0]} of {completion}.",
                )


def _wrong_choice(logits: Intervals, position: int, token: int) -> WrongChoice:
    low, middle, high = logits.low[position], logits.middle[position], logits.high[position]
    best = int(np.where(np.isfinite(low), middle, -np.inf).argmax())
    doubt = middle[best] - low[best] + (high[token] - middle[token] if np.isfinite(middle[token]) else 0)
    return WrongChoice(position, best, float(middle[best] - middle[token]), float(doubt))


def rms(values: Floats, present: np.ndarray | bool = True) -> Floats:
    result: Floats = np.sqrt(np.mean(np.square(values), axis=-1, where=present))
    return result


def scored_ids(reported: Logprobs) -> Ints:
    """The tokens to score: the reported ones, then others if those are too few to measure noise on."""
    ids = np.where(reported.ids >= 0, reported.ids, reported.ids[:, :1])
    if ids.shape[1] >= NOISE_SAMPLE:
        return ids
    return np.hstack([ids, np.broadcast_to(np.arange(NOISE_SAMPLE), (len(ids), NOISE_SAMPLE))])


def _errors(reported: Logprobs, score: Score) -> Errors:
    present = reported.ids >= 0
    width = present.shape[1]
    sampled = np.hstack([present, np.ones((len(present), score.exact.shape[1] - width), bool)])
    exact, noise = score.exact[:, :width], score.rounded - score.exact
    errors, leeway = np.where(present, reported.values - exact, 0), None
    if score.swapped is not None:
        leeway = SWAP_LEEWAY * rms(score.swapped - score.exact, sampled)
        errors *= (1 - leeway / rms(errors, present).clip(1e-12)).clip(0)[:, None]
    centred = np.where(present, exact - exact.mean(axis=1, where=present, keepdims=True), 0)
    direction = centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(1e-6)
    stretch, noise_stretch = ((each * direction).sum(axis=1) for each in (errors, noise[:, :width]))
    return Errors(rms(errors, present), rms(noise, sampled), present.sum(axis=1), stretch, noise_stretch, leeway)


def _decode_errors(reported: Logprobs, logits: Score, count: int | None) -> Errors:
    """`count` is the number of likeliest tokens that must all be there."""
    exact, rounded = log_softmax(logits.exact), log_softmax(logits.rounded)
    ids = scored_ids(reported)
    passes = (exact, rounded) if logits.swapped is None else (exact, rounded, log_softmax(logits.swapped))
    errors = _errors(reported, Score(*(np.take_along_axis(values, ids, axis=1) for values in passes)))
    if not count:
        return errors
    # A token that belongs among the top ones but was left out is an error of at least its lead.
    np.put_along_axis(exact, ids[:, : reported.ids.shape[1]], -np.inf, axis=1)
    lead = exact.max(axis=1) - _ranked(reported, count).values[:, -1]
    lead = (lead if errors.leeway is None else lead - SWAP_LEEWAY * errors.leeway).clip(0)
    return replace(errors, engine=np.hypot(errors.engine, lead / np.sqrt(count)))


def _ranked(reported: Logprobs, count: int) -> Logprobs:
    order = np.argsort(-reported.values, axis=1)[:, :count]  # NaN, which pads, sorts last.
    return Logprobs(np.take_along_axis(reported.ids, order, 1), np.take_along_axis(reported.values, order, 1))


def _raw_logits(completion: Completion, score: Score) -> tuple[Intervals, Floats, Floats]:
    """The engine's logits as far as they are known; the noise; and the doubt about their common offset."""
    exact, request = score.exact, completion.request
    if request.allowed_token_ids:
        contenders = np.broadcast_to(request.allowed_token_ids, (len(exact), len(request.allowed_token_ids)))
    else:
        contenders = np.empty((len(exact), 0), int)
    contenders = np.hstack([contenders, np.argpartition(exact, -CONTENDERS, axis=1)[:, -CONTENDERS:]])
    slips = np.take_along_axis(score.rounded - exact, contenders, axis=1)
    noise, offset_noise = (np.maximum(part, rms(part)) for part in (slips.std(axis=1), rms(slips)))
    if score.swapped is not None:
        swaps = rms(np.take_along_axis(score.swapped - exact, contenders, axis=1))
        noise, offset_noise = noise + swaps, offset_noise + swaps
    doubt = np.maximum(DOUBT * noise, ARITHMETIC_DOUBT)[:, None]
    if not (2 * doubt[:, 0] < np.ptp(exact, axis=1)).any():
        raise SuiteError(
            "The host reference is too noisy in this dtype to rule out any token.",
            f"Its 16-bit logits lie {noise.min():.3g} or more from its fp32 ones over {completion}.",
        )
    logits = Intervals(exact - doubt, exact.copy(), exact + doubt)
    if completion.logprobs and request.logprobs and not request.logprob_token_ids:
        top = _ranked(completion.logprobs, request.logprobs)
        values = top.values + (np.take_along_axis(exact, top.ids, axis=1) - top.values).mean(axis=1, keepdims=True)
        for part, slack in (
            (logits.low, -ARITHMETIC_DOUBT),
            (logits.middle, 0),
            (logits.high, ARITHMETIC_DOUBT),
        ):
            np.minimum(part, values[:, -1:] + slack, out=part)
            np.put_along_axis(part, top.ids, values + slack, axis=1)
    return logits, noise, DOUBT * offset_noise[:, None]
