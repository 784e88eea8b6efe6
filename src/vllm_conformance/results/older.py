"""Reads a case's outcome out of its message, for the reports that were written before outcomes had fields."""

from __future__ import annotations

import re
from typing import Any

from vllm_conformance.core.evidence import size_of
from vllm_conformance.core.meetings import NOTHING
from vllm_conformance.core.places import INTRODUCTION
from vllm_conformance.core.unsupported import Reason

_SMALLEST_SET = re.compile(r"The smallest set that fails is: (.+)\.")
_PLACES = [re.compile(rf"^{lead} (.+):\d+ in (\S+)\.$", re.MULTILINE) for lead in (INTRODUCTION, "Raised at")]
_REFUSED_KEYWORDS = "vLLM refuses some schemas with "
# Only these change a verdict or its wording.
_REASONS = {
    Reason.DECLARED: re.compile(r"Backend \S+ (lacks|declares|has no)|Mode \S+ has no warmup"),
    Reason.ENDPOINT: re.compile(r".*(a server does not show|the endpoint is already running)"),
    Reason.ARGUMENTS: re.compile(r"The host reference cannot follow|The engine's arguments"),
    Reason.REFUSED: re.compile(r"The installed vLLM refuses"),
}


def with_outcome(case: dict[str, Any]) -> dict[str, Any]:
    if case["status"] == "pass":
        notes = (note for note in map(str, case.get("notes") or ()) if note.startswith(_REFUSED_KEYWORDS))
        return next((case | {"culprits": note.removeprefix(_REFUSED_KEYWORDS).split(", ")} for note in notes), case)
    first, second, *_ = [*map(str.strip, case["message"].strip().splitlines()), "", ""]
    found: dict[str, Any] = {"clause": first}
    if smallest := _SMALLEST_SET.fullmatch(first):
        found |= {"clause": second, "trigger": sorted(set(smallest[1].split(" + ")) - {NOTHING})}
    if at := next(filter(None, (pattern.search(case["message"]) for pattern in _PLACES)), None):
        found["place"] = f"{at[1].rpartition('/')[2]} in {at[2]}"
    if case["status"] == "unsupported":
        found["why"] = next((reason.why for reason, words in _REASONS.items() if words.match(first)), "")
    return case | found | size_of(case.get("measurements") or {})
