"""What the reference expects of a run, in the form that an exported script reads."""

from __future__ import annotations

from typing import Any

import numpy as np

from vllm_conformance.core.pooling import PoolingRun
from vllm_conformance.core.traffic import Completion, Run
from vllm_conformance.oracle import assertions
from vllm_conformance.oracle.audit import Audited, rms
from vllm_conformance.oracle.reference import Reference
from vllm_conformance.oracle.shape import malformation
from vllm_conformance.oracle.vectors import yardsticks


def expected_of(reference: Reference, run: Run | PoolingRun | None) -> dict[str, Any]:
    if not isinstance(run, PoolingRun):
        return _of_tokens(reference, run) if run else {"completions": []}
    judged, groups = reference.audit_vectors(run), []
    for activated in {result.request.activated for result in run.results}:
        own = [(result, score) for result, score in judged if result.request.activated == activated]
        typical, limits, leeway = yardsticks(own)
        rows = zip(own, limits.tolist(), leeway.tolist(), strict=True)
        vectors = [
            {"row": result.row, "values": score.exact.tolist(), "limit": limit, "leeway": spare}
            for (result, score), limit, spare in rows
        ]
        groups.append({"average": assertions.AVERAGE_LIMIT * typical, "vectors": vectors})
    return {"groups": groups}


def _of_tokens(reference: Reference, run: Run) -> dict[str, Any]:
    checkpoint = reference.checkpoint
    faults = [malformation(done, checkpoint.vocabulary, checkpoint.eos) for done in run.completions]
    if any(faults):
        return {
            "completions": [
                {"malformed": _shape(done)} if fault else {}
                for done, fault in zip(run.completions, faults, strict=True)
            ]
        }
    audit, limits = reference.audit(run), {}
    for phase in assertions.PHASES:
        if rows := assertions.errors_in(audit, phase):
            noise = np.concatenate([errors.noise for _, errors in rows])
            limits[phase] = {
                "position": assertions.POSITION_LIMIT * float(noise.max()),
                "request": assertions.REQUEST_LIMIT * max(float(rms(errors.noise)) for _, errors in rows),
                "average": assertions.AVERAGE_LIMIT * float(rms(noise)),
                "positions_for_average": assertions.AVERAGE_POSITIONS,
            }
    return {"limits": limits, "completions": [_of_completion(reference, entry) for entry in audit]}


def _shape(done: Completion) -> list[Any]:
    """As the script spells it."""
    listed = [int((part.ids >= 0).sum()) if part else 0 for part in (done.prompt_logprobs, done.logprobs)]
    return [len(done.tokens), done.finish_reason, *listed]


def _of_completion(reference: Reference, entry: Audited) -> dict[str, Any]:
    done = entry.completion
    found: dict[str, Any] = {"tokens": done.tokens, "ruled_out": [choice.position for choice in entry.wrong_choices]}
    # Under a constraint, vLLM takes its logprobs after the mask.
    values = {} if done.request.structured_outputs else reference.expected_logprobs(done)
    for phase, reported, errors in (
        ("prompt", done.prompt_logprobs, entry.prompt),
        ("decode", done.logprobs, entry.decode),
    ):
        if reported and errors and phase in values:
            rows = zip(reported.ids.tolist(), values[phase].tolist(), strict=True)
            found[phase] = [
                {token: round(value, 7) for token, value in zip(*row, strict=True) if token >= 0} for row in rows
            ]
            found[f"{phase}_leeway"] = [] if errors.leeway is None else errors.leeway.tolist()
    return found
