"""Drafts known-failure entries for the unexpected failures in reports."""

from __future__ import annotations

import glob
import json
from collections.abc import Sequence

from vllm_conformance.core.cases import OPTIONAL
from vllm_conformance.core.meetings import spelt
from vllm_conformance.core.outcome_record import UNBOUNDED, headline_of
from vllm_conformance.results.records import FAILURES, Record
from vllm_conformance.results.ruling import Cause
from vllm_conformance.results.text import printable

PLACEHOLDER = "TODO: say why, and link the issue."
# An error may grow by this much with another seed or device before it counts as another fault.
ROOM = 1.5


def draft(causes: Sequence[Cause]) -> str:
    """One entry for each cause. It names ids, so it excuses no case unseen."""
    blocks, left_out = [], []
    for cause in causes:
        reasons = {case["id"]: _why_left_out(case, printable(headline_of(case))) for case in cause.cases}
        left_out += [f"# Left out: {_quoted(case_id)} {reason}" for case_id, reason in reasons.items() if reason]
        if cases := [case for case in cause.cases if not reasons[case["id"]]]:
            blocks.append(_entry(cause.words, cases))
    if left_out:
        blocks.append("\n".join(left_out))
    return "\n\n".join(blocks or ["# No unexpected failures."]) + "\n"


def _entry(words: str, cases: list[Record]) -> str:
    # An engine that is merely slow is stopped at another place each time.
    places = {"" if case["status"] == "timeout" else case.get("place", "") for case in cases}
    keys = {
        "case": {glob.escape(case["id"]) for case in cases},
        "status": {case["status"] for case in cases},
        "signature": {headline_of(case) for case in cases},
        "trigger": {spelt(case["trigger"]) for case in cases if case.get("trigger")},
        "place": places - {""} if len(places) == 1 else set(),
        # A loss that is accepted for some layers is not accepted for others.
        "culprits": {
            glob.escape(name) for case in cases if "/census." in case["id"] for name in case.get("culprits", ())
        },
    }
    # A plain engine's failure has the empty trigger, which no entry can spell.
    keys["trigger"] = set() if any(case.get("trigger") == [] for case in cases) else keys["trigger"]
    lines = [f"{key} = {_listed(sorted(values))}" for key, values in keys.items() if values]
    for size in ("error", "gap"):
        largest = max((case.get(size) or 0 for case in cases if case["status"] == "fail"), default=0)
        lines += [f"max_{size} = {ROOM * largest:.3g}"] if 0 < largest < UNBOUNDED else []
    return "\n".join(["[[failure]]", *lines, f"reason = {_quoted(f'{PLACEHOLDER} {words}')}"])


def _listed(texts: Sequence[str]) -> str:
    return _quoted(texts[0]) if len(texts) == 1 else "[\n" + "".join(f"  {_quoted(each)},\n" for each in texts) + "]"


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
