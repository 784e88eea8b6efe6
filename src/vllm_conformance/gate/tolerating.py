"""Lets a baseline stand in for a known-failure file."""

from __future__ import annotations

from collections.abc import Sequence

from vllm_conformance.core.outcome_record import OutcomeRecord
from vllm_conformance.results.known.draft import ROOM
from vllm_conformance.results.reader import Report
from vllm_conformance.results.records import standing

# With the same seed the requests are the same, so an error has less reason to grow.
ROOM_WITH_SAME_SEED = 1.2


def tolerate(baseline: Sequence[Report], reports: Sequence[Report]) -> None:
    """Only what has been read changes: a failure counts as known if the baseline has it, and no milder."""
    earlier = {case["id"]: case for report in baseline for case in report.cases}
    room = ROOM_WITH_SAME_SEED if len({each.selection.get("seed") for each in (*baseline, *reports)}) == 1 else ROOM
    for case in (case for report in reports for case in report.cases if standing(case) in ("unexpected", "known")):
        old = earlier.get(case["id"])
        if case["status"] == "pass":
            case.update(known=False, problem="")
        elif old and old["status"] not in ("pass", "unsupported"):
            worse = _how_worse(OutcomeRecord.of(old), OutcomeRecord.of(case), room)
            case.update(problem=worse, as_in_baseline=not worse, reason=case.get("reason") or "as in the baseline")


def _how_worse(old: OutcomeRecord, new: OutcomeRecord, room: float) -> str:
    # A clause names its culprits, and an engine that is merely slow is stopped at another place each time.
    has_same_words = {*new.culprits} <= {*old.culprits} if old.culprits and new.culprits else new.clause == old.clause
    is_elsewhere = new.status != "timeout" and old.place and new.place != old.place
    if new.status != old.status or not has_same_words or is_elsewhere or new.trigger != old.trigger:
        return f"another cause than in the baseline, which had {old.status}: {old.clause}"
    for name, was, now in (("error", old.error, new.error), ("gap", old.gap, new.gap)):
        if was and now and now > room * was:
            return f"a larger {name} than in the baseline: {now:.3g} against {was:.3g}"
    return ""
