"""Drafts known-failure entries for the unexpected failures in reports."""

from __future__ import annotations

import glob
import json
from collections import defaultdict
from collections.abc import Sequence

from vllm_conformance.core.cases import OPTIONAL
from vllm_conformance.results.reader import Report, backend_of
from vllm_conformance.results.records import FAILURES, standing
from vllm_conformance.results.text import first_line, printable

PLACEHOLDER = "TODO: say why this fails, and link the issue"


def draft(reports: Sequence[Report]) -> str:
    """One entry for each backend, status and signature. It names ids, so it excuses no case unseen."""
    groups: defaultdict[tuple[str, str, str], set[str]] = defaultdict(set)
    left_out = []
    for case in (case for report in reports for case in report.cases if standing(case) == "unexpected"):
        signature = first_line(printable(case["message"]))
        if reason := _why_left_out(case["id"], case["status"], signature):
            left_out.append(f"# Left out: {_quoted(case['id'])} {reason}")
        else:
            groups[backend_of(case["id"]), case["status"], signature].add(case["id"])

    blocks = [_entry(status, signature, sorted(ids)) for (_, status, signature), ids in sorted(groups.items())]
    if left_out:
        blocks.append("\n".join(left_out))
    return "\n\n".join(blocks or ["# No unexpected failures."]) + "\n"


def _entry(status: str, signature: str, ids: list[str]) -> str:
    patterns = [_quoted(glob.escape(case_id)) for case_id in ids]
    case = patterns[0] if len(patterns) == 1 else "[\n" + "".join(f"  {each},\n" for each in patterns) + "]"
    return "\n".join(
        [
            "[[failure]]",
            f"case = {case}",
            f"status = {_quoted(status)}",
            f"signature = {_quoted(signature)}",
            f"reason = {_quoted(PLACEHOLDER)}",
        ]
    )


def _why_left_out(case_id: str, status: str, signature: str) -> str | None:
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
