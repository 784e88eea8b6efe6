"""The verdicts. A message's first line holds no figure, so that a known failure can quote it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np

from vllm_conformance import evidence
from vllm_conformance.errors import Nonconformance
from vllm_conformance.oracle.audit import Entry, Errors, rms
from vllm_conformance.oracle.distribution import Tally
from vllm_conformance.oracle.processing import Mistake
from vllm_conformance.traffic import Completion, Floats

Audit = Sequence[Entry]
Phase = Literal["prompt", "decode"]
PHASES: tuple[Phase, ...] = ("prompt", "decode")

# Multiples of the yardstick: over a workload, over one request, and at the worst position.
AVERAGE_LIMIT = 2.0
REQUEST_LIMIT = 3.0
POSITION_LIMIT = 4.0
# An RMS over fewer logprobs than these strays too far by chance, so only the worst position judges them.
AVERAGE_POSITIONS, AVERAGE_VALUES, REQUEST_VALUES = 8, 100, 20


def require(holds: object, headline: str, *details: str) -> None:
    if not holds:
        raise Nonconformance("\n".join([headline, *details]))


def errors_in(audit: Audit, phase: Phase) -> list[tuple[Completion, Errors]]:
    return [(entry.completion, errors) for entry in audit if (errors := getattr(entry, phase))]


def excess(rows: Sequence[tuple[Completion, Errors]], phase: Phase, yardstick: str) -> list[str]:
    """Each way in which the errors pass the bound."""
    errors, noise = (np.concatenate([getattr(row, part) for _, row in rows]) for part in ("engine", "noise"))
    typical, worst = max(float(rms(noise)), 1e-12), max(float(noise.max()), 1e-12)

    def position_of(completion: Completion, row_errors: Floats) -> str:
        index = int(row_errors.argmax())
        position = index + (1 if phase == "prompt" else len(completion.request.prompt))
        return f"at token {position} of {completion}"

    def request_yardstick(row: Errors) -> float:
        return max(float(rms(row.noise)), typical)

    measures = []
    if len(errors) >= AVERAGE_POSITIONS and sum(row.counts.sum() for _, row in rows) >= AVERAGE_VALUES:
        measures.append(
            ("average", f"over {len(errors)} positions", float(rms(errors)), typical, AVERAGE_LIMIT)
        )
    if requests := [
        ("request", f"over {completion}", float(rms(row.engine)), request_yardstick(row), REQUEST_LIMIT)
        for completion, row in rows
        if row.counts.sum() >= REQUEST_VALUES
    ]:
        measures.append(max(requests, key=lambda measure: measure[2] / measure[3]))
    completion, row = max(rows, key=lambda row: float(row[1].engine.max()))
    measures.append(
        ("position", position_of(completion, row.engine), float(errors.max()), worst, POSITION_LIMIT)
    )
    lines = []
    for name, where, error, scale, limit in measures:
        evidence.measure(f"{name} error / limit", error / scale / limit)
        if not error <= scale * limit:
            lines.append(
                f"RMS error {error:.3g} {where}: {error / scale:.1f} times {yardstick}; the limit is {scale * limit:.3g}."
            )
    evidence.measure("RMS error", float(rms(errors)))
    evidence.plot(
        f"{phase} position, request after request",
        "RMS logprob error",
        errors.tolist(),
        worst * POSITION_LIMIT,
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
    raise Nonconformance(
        f"The engine chose tokens that the request rules out.\n{culprit} {len(wrong)} of {choices} tokens are ruled out.\n"
        f"Worst: output token {choice.position} of {completion} is {completion.tokens[choice.position]}, whose processed "
        f"logit lies {choice.gap:.3g} below that of token {choice.best}; rounding explains {choice.doubt:.3g}."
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
        setting = f"temperature={request.temperature}, top_k={request.top_k}, top_p={request.top_p}, min_p={request.min_p}"
        tallies[setting] = tallies.get(setting, Tally()) + entry.tally
    pooled = tallies["all settings together"] = pooled_tally(audit)
    evidence.measure("draws", pooled.draws)
    evidence.measure("tilt in standard deviations", abs(pooled.deviations))
    evidence.measure("smallest temperature error seen", pooled.temperature_error_seen)
    faults = [f"With {setting}: {fault}." for setting, tally in tallies.items() if (fault := tally.fault())]
    require(not faults, "The sampled tokens do not follow the reference's distribution.", *faults)
    evidence.witness("tokens were drawn from a choice of several", pooled.information > 0)


def assert_each_distributed_right(audit: Audit) -> None:
    """A request that took on a neighbour's setting would vanish in a pooled test."""
    faults = [f"In {entry.completion}: {fault}." for entry in audit if (fault := entry.tally.fault())]
    require(not faults, "The sampled tokens do not follow the reference's distribution.", *faults[:4])


def witness_exposes(audit: Audit, mistakes: Iterable[Mistake]) -> None:
    for mistake in mistakes:
        evidence.witness(
            f"{mistake.value} would have been seen", any(mistake in entry.exposes for entry in audit)
        )
