"""The verdicts. A clause holds no figure, so that a known failure can quote it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from vllm_conformance.core import evidence
from vllm_conformance.core.errors import Malformed, Nonconformance, Skewed
from vllm_conformance.core.meetings import SHARED
from vllm_conformance.core.outcome_record import bounded
from vllm_conformance.core.traffic import Completion, Floats
from vllm_conformance.oracle.audit import Audited, Errors, rms
from vllm_conformance.oracle.distribution import Tally
from vllm_conformance.oracle.processing import Mistake

Audit = Sequence[Audited]
Phase = Literal["prompt", "decode"]
PHASES: tuple[Phase, ...] = ("prompt", "decode")

# Multiples of the yardstick: over a workload, over one request, and at the worst position.
AVERAGE_LIMIT = 2.0
REQUEST_LIMIT = 3.0
POSITION_LIMIT = 4.0
# Standard errors by which a request's mean stretch may pass the yardstick.
STRETCH_MARGIN = 6.0
# An RMS over fewer logprobs than these strays too far by chance, so only the worst position judges them.
AVERAGE_POSITIONS, AVERAGE_VALUES, REQUEST_VALUES = 8, 100, 20


class Measure(NamedTuple):
    name: str
    found: str
    error: float
    # The yardstick, and the multiple of it that is allowed.
    scale: float
    limit: float

    @property
    def holds(self) -> bool:
        return self.error <= self.scale * self.limit


def require(
    holds: object,
    headline: str,
    *details: str,
    culprits: Iterable[str] = (),
    kind: type[Nonconformance] = Nonconformance,
    **facts: Any,
) -> None:
    """`facts` are further fields of the failure's OutcomeRecord."""
    if not holds:
        facts = {"culprits": tuple(sorted(set(culprits))), **evidence.size(), **facts}
        raise kind(headline, *details, **facts)


def require_none(culprits: Iterable[str], headline: str, *details: str, **facts: Any) -> None:
    """The first line names them all, so that a known failure that quotes it cannot hide another."""
    names = sorted(set(culprits))
    require(not names, f"{headline}: {', '.join(names)}.", *details, culprits=names, **facts)


def malformed(fault: str, wrong: Iterable[Completion] = ()) -> Malformed:
    return Malformed(
        "The engine's output is malformed.", f"The engine is wrong: {fault}.", wrong_requests=_kinds_of(wrong)
    )


def _kinds_of(completions: Iterable[Completion]) -> tuple[tuple[str, ...], ...]:
    kinds = (each.request.kinds() | ({SHARED} if each.cached_tokens else set()) for each in completions)
    return tuple(sorted({tuple(sorted(each)) for each in kinds}))


def errors_in(audit: Audit, phase: Phase) -> list[tuple[Completion, Errors]]:
    return [(entry.completion, errors) for entry in audit if (errors := getattr(entry, phase))]


def _stretches(rows: Sequence[tuple[Completion, Errors]], phase: Phase, typical: float) -> Iterator[Measure]:
    """Rounding stretches the logits one way or the other, and a wrong scale always the same way."""
    for completion, row in rows:
        if row.engine_stretch is not None and row.noise_stretch is not None and row.counts.sum() >= REQUEST_VALUES:
            # A token that repeats brings the same rounding again.
            distinct = len(set(completion.request.prompt[1:] if phase == "prompt" else completion.tokens))
            scale = max(typical, float(rms(row.noise_stretch)))
            stretch = abs(float(row.engine_stretch.mean()))
            yield Measure(
                "stretch",
                f"Mean stretch {stretch:.3g} over {completion}",
                stretch,
                scale,
                1 + STRETCH_MARGIN / distinct**0.5,
            )


def _measures(rows: Sequence[tuple[Completion, Errors]], phase: Phase) -> list[Measure]:
    """The worst position's comes last."""
    errors, noise = (np.concatenate([getattr(row, part) for _, row in rows]) for part in ("engine", "noise"))
    typical, worst = max(float(rms(noise)), 1e-12), max(float(noise.max()), 1e-12)

    def position_of(completion: Completion, row_errors: Floats) -> str:
        return f"at token {_first_position(completion, phase) + int(row_errors.argmax())} of {completion}"

    def of_rms(name: str, error: Floats, where: str, scale: float, limit: float) -> Measure:
        return Measure(name, f"RMS error {error:.3g} {where}", float(error), scale, limit)

    measures = []
    if len(errors) >= AVERAGE_POSITIONS and sum(row.counts.sum() for _, row in rows) >= AVERAGE_VALUES:
        measures.append(of_rms("average", rms(errors), f"over {len(errors)} positions", typical, AVERAGE_LIMIT))
    requests = [
        of_rms("request", rms(row.engine), f"over {completion}", max(float(rms(row.noise)), typical), REQUEST_LIMIT)
        for completion, row in rows
        if row.counts.sum() >= REQUEST_VALUES
    ]
    for alike in filter(None, (requests, list(_stretches(rows, phase, typical)))):
        measures.append(max(alike, key=lambda measure: measure.error / measure.scale / measure.limit))
    completion, row = max(rows, key=lambda row: float(row[1].engine.max()))
    return [*measures, of_rms("position", errors.max(), position_of(completion, row.engine), worst, POSITION_LIMIT)]


def onset(rows: Sequence[tuple[Completion, Errors]], phase: Phase) -> str | None:
    """The earliest position from which a request's error adds up to more than one position may have."""
    noise = np.concatenate([row.noise for _, row in rows])
    usual, evidence_needed = AVERAGE_LIMIT * float(rms(noise)), (POSITION_LIMIT * float(noise.max())) ** 2
    starts = []
    for completion, row in rows:
        # A cumulative sum that falls while the error is honest: it is lowest where the error begins.
        total = np.concatenate([[0], np.cumsum(np.square(row.engine, dtype=np.float64) - usual**2)])
        if len(risen := np.flatnonzero(total - np.minimum.accumulate(total) > evidence_needed - usual**2)):
            starts.append((_first_position(completion, phase) + int(total[: risen[0] + 1].argmin()), completion))
    if not starts:
        return None
    position, completion = min(starts, key=lambda start: start[0])
    return f"The error starts at token {position}, in {completion}."


def _first_position(completion: Completion, phase: Phase) -> int:
    return 1 if phase == "prompt" else len(completion.request.prompt)


def within_bound(rows: Sequence[tuple[Completion, Errors]], phase: Phase) -> bool:
    return all(measure.holds for measure in _measures(rows, phase))


def excess(rows: Sequence[tuple[Completion, Errors]], phase: Phase, yardstick: str) -> list[str]:
    """Each way in which the errors pass the bound. The figures go into the report."""
    errors, measures = np.concatenate([row.engine for _, row in rows]), _measures(rows, phase)
    lines = []
    for measure in measures:
        name, found, error, scale, limit = measure
        evidence.measure(f"{name} error / limit", error / scale / limit)
        if not measure.holds:
            lines.append(f"{found}: {error / scale:.1f} times {yardstick}; the limit is {scale * limit:.3g}.")
    if lines and (start := onset(rows, phase)):
        lines.append(start)
    evidence.measure("RMS error", float(rms(errors)))
    evidence.measure("RMS limit", AVERAGE_LIMIT * float(rms(np.concatenate([row.noise for _, row in rows]))))
    evidence.plot(
        f"{phase} position, request after request",
        "RMS logprob error",
        errors.tolist(),
        measures[-1].scale * POSITION_LIMIT,
    )
    return lines


def assert_logprobs_match(audit: Audit, phase: Phase) -> None:
    rows = errors_in(audit, phase)
    evidence.witness(f"{phase} logprobs came back", rows)
    lines = excess(rows, phase, "Transformers' own error in this dtype")
    require(
        not lines,
        "The engine's logprobs differ from the reference.",
        f"The engine is wrong in the {phase}.",
        *lines,
        wrong_requests=_kinds_of(_wrong_by_themselves(rows) or (each for each, _ in rows)) if lines else (),
    )


def _wrong_by_themselves(rows: Sequence[tuple[Completion, Errors]]) -> list[Completion]:
    worst = POSITION_LIMIT * max(float(row.noise.max()) for _, row in rows)
    return [completion for completion, row in rows if row.engine.max() > worst]


def assert_right_at_each_length(audit: Audit) -> None:
    """A long prompt's right positions would water down the wrong ones, so each doubling is judged by itself too."""
    assert_logprobs_match(audit, "prompt")
    for completion, errors in errors_in(audit, "prompt"):
        positions = np.arange(1, len(errors.engine) + 1)
        for low in (2**power for power in range(8, int(positions[-1]).bit_length())):
            band = (low <= positions) & (positions < 2 * low)
            if band.sum() * errors.counts.min() < AVERAGE_VALUES or band.sum() < AVERAGE_POSITIONS:
                continue
            error, scale = float(rms(errors.engine[band])), float(max(rms(errors.noise[band]), rms(errors.noise)))
            evidence.measure("average error / limit", error / scale / AVERAGE_LIMIT)
            require(
                error <= scale * AVERAGE_LIMIT,
                "The engine's logprobs differ from the reference.",
                f"The engine is wrong in the prompt. RMS error {error:.3g} over {band.sum()} positions: "
                f"{error / scale:.1f} times Transformers' own error in this dtype.",
                f"The error starts between token {low} and token {2 * low}, in {completion}.",
            )


def assert_tokens_allowed(audit: Audit) -> None:
    """A greedy request took the best token, and a sampled one stayed within its support."""
    choices = sum(len(entry.completion.tokens) for entry in audit)
    evidence.witness("tokens came back", choices)
    evidence.measure("tokens judged", choices)
    wrong = [(entry.completion, choice) for entry in audit for choice in entry.wrong_choices]
    if not wrong:
        return
    completion, choice = max(wrong, key=lambda pair: pair[1].gap - pair[1].doubt)
    culprit = (
        "The sampler is wrong, judged by the engine's own logprobs."
        if completion.logprobs
        else "The sampler is wrong, or the model is if `parity` fails too."
    )
    require(
        False,
        "The engine chose tokens that the request rules out.",
        f"{culprit} {len(wrong)} of {choices} tokens are ruled out.",
        f"Worst: output token {choice.position} of {completion} is {completion.tokens[choice.position]}, "
        f"whose processed logit lies {choice.gap:.3g} below that of token {choice.best}; "
        f"rounding explains {choice.doubt:.3g}.",
        gap=bounded(choice.gap),
        wrong_requests=_kinds_of(completion for completion, _ in wrong),
    )


def assert_served_right(audit: Audit) -> None:
    """Every logprob that was asked for, and every token."""
    for phase in PHASES:
        if errors_in(audit, phase):
            assert_logprobs_match(audit, phase)
    assert_tokens_allowed(audit)


def pooled_tally(audit: Audit) -> Tally:
    return sum((entry.tally for entry in audit), Tally())


def assert_distributed_right(audit: Audit) -> None:
    """Each setting apart, since opposite errors could cancel, and then all together."""
    tallies: dict[str, Tally] = {}
    for entry in audit:
        request = entry.completion.request
        setting = (
            f"temperature={request.temperature}, top_k={request.top_k}, top_p={request.top_p}, min_p={request.min_p}"
        )
        tallies[setting] = tallies.get(setting, Tally()) + entry.tally
    pooled = tallies["all settings together"] = pooled_tally(audit)
    evidence.measure("draws", pooled.draws)
    evidence.measure("tilt in standard deviations", abs(pooled.deviations))
    evidence.measure("smallest temperature error seen", pooled.temperature_error_seen)
    faults = [f"With {setting}: {fault}." for setting, tally in tallies.items() if (fault := tally.fault())]
    require(not faults, "The sampled tokens do not follow the reference's distribution.", *faults, kind=Skewed)
    evidence.witness("tokens were drawn from a choice of several", pooled.information > 0)


def assert_each_distributed_right(audit: Audit) -> None:
    """A request that took on a neighbour's setting would vanish in a pooled test."""
    faults = [(entry.completion, fault) for entry in audit if (fault := entry.tally.fault())]
    require(
        not faults,
        "The sampled tokens do not follow the reference's distribution.",
        *(f"In {completion}: {fault}." for completion, fault in faults[:4]),
        kind=Skewed,
        wrong_requests=_kinds_of(completion for completion, _ in faults),
    )


def witness_exposes(audit: Audit, mistakes: Iterable[Mistake]) -> None:
    for mistake in mistakes:
        evidence.witness(f"{mistake.value} would have been seen", any(mistake in entry.exposes for entry in audit))
