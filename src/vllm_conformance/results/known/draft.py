"""Drafts known-failure entries for the unexpected failures in reports."""

from __future__ import annotations

import glob
import json
from collections import defaultdict
from collections.abc import Sequence

from vllm_conformance.core.cases import OPTIONAL
from vllm_conformance.core.meetings import spelt
from vllm_conformance.core.outcome_record import UNBOUNDED, headline_of
from vllm_conformance.results.reader import backend_of
from vllm_conformance.results.records import FAILURES, Record, standing
from vllm_conformance.results.text import printable

PLACEHOLDER = "TODO: say why this fails, and link the issue"
# An error may grow by this much with another seed or device before it counts as another fault.
ROOM = 1.5


def draft(cases: Sequence[Record]) -> str:
    """One entry for each backend, status, signature and place. It names ids, so it excuses no case unseen."""
    groups: defaultdict[tuple[str, str, str, str], list[Record]] = defaultdict(list)
    left_out = []
    for case in (case for case in cases if standing(case) == "unexpected"):
        signature = printable(headline_of(case))
        if reason := _why_left_out(case, signature):
            left_out.append(f"# Left out: {_quoted(case['id'])} {reason}")
        else:
            # An engine that is merely slow is stopped at another place each time.
            place = "" if case["status"] == "timeout" else case.get("place", "")
            groups[backend_of(case["id"]), case["status"], signature, place].append(case)

    blocks = [_entry(*key[1:], groups[key]) for key in sorted(groups)]
    if left_out:
        blocks.append("\n".join(left_out))
    return "\n\n".join(blocks or ["# No unexpected failures."]) + "\n"


def _entry(status: str, signature: str, place: str, cases: list[Record]) -> str:
    patterns = [_quoted(glob.escape(case_id)) for case_id in sorted({case["id"] for case in cases})]
    largest = max((case.get("error") or 0 for case in cases), default=0) if status == "fail" else 0
    case = patterns[0] if len(patterns) == 1 else "[\n" + "".join(f"  {each},\n" for each in patterns) + "]"
    return "\n".join(
        [
            "[[failure]]",
            f"case = {case}",
            f"status = {_quoted(status)}",
            f"signature = {_quoted(signature)}",
            *([f"trigger = {_quoted(spelt(trigger))}"] if (trigger := cases[0].get("trigger")) else []),
            *([f"place = {_quoted(place)}"] if place else []),
            *([f"max_error = {ROOM * largest:.3g}"] if 0 < largest < UNBOUNDED else []),
            f"reason = {_quoted(PLACEHOLDER)}",
        ]
    )


def _why_left_out(case: Record, signature: str) -> str | None:
    case_id, status = case["id"], case["status"]
    if case.get("flaky"):
        return "is flaky, and an entry expects a case to fail each time."
    if status == "error":
        return "is the suite's own error, which no entry covers."
    if status not in FAILURES:
        return "no longer fails; remove it from its entry."
    if case_id.endswith(OPTIONAL):
        return "is in no profile, so no entry can name it."
    if not signature:
        return "has no message to take a signature from."
    return None


def _quoted(text: str) -> str:
    # Without control characters, a JSON string is a TOML string.
    return json.dumps(printable(text), ensure_ascii=False)
