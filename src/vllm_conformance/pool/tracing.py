"""Adds to a failure what only the engine's log says of it."""

from __future__ import annotations

from vllm_conformance.core.errors import EngineFailure, Outcome
from vllm_conformance.core.places import INTRODUCTION, innermost_frame, thrown_in
from vllm_conformance.core.secrets import without_secrets


def traced(failure: Outcome, log: str) -> Outcome:
    logged = thrown_in(log)
    # A worker's error may reach the engine as another one, which says nothing of the cause.
    if failure.thrown and logged and (words := logged[0].words.partition("\n")[0]) not in str(failure):
        failure = failure.amended(f"Before that, its log has {logged[0].kind}: {without_secrets(words)[:300]}")
    if isinstance(failure, EngineFailure) and (frame := innermost_frame(log)):
        failure = failure.amended(f"{INTRODUCTION} {frame}.", frame=str(frame), place=frame.place)
    return failure.amended(thrown=(*failure.thrown, *logged))
