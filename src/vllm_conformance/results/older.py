"""Works out what the reports of earlier releases do not state: a case's outcome, and the size of their profile."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import Any

from vllm_conformance.core.cases import CORE_FAMILIES, FAMILIES, PROFILES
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
    Reason.ARGUMENTS: re.compile(r"The engine's arguments"),
    Reason.REFERENCE: re.compile(r"The host reference cannot follow"),
    Reason.REFUSED: re.compile(r"The installed vLLM refuses"),
}
# The cases of smoke, standard and release, in the first and in the fifth of the numbered revisions that they had.
_PROFILE_SIZES = {
    "cpu": ((93, 3611, 23702), (102, 6085, 43973)),
    "cuda": ((93, 5699, 35504), (102, 9481, 77525)),
    "rocm": ((93, 5699, 35504), (102, 9701, 86085)),
    "xpu": ((93, 5699, 35504), (102, 9422, 71514)),
    "hpu": ((94, 5233, 9967), (103, 8851, 19313)),
    "tpu": ((45, 1029, 1978), (52, 2110, 4086)),
    "tt": ((91, 259, 287), (100, 390, 526)),
    "npu": ((93, 4210, 15581), (102, 7231, 29992)),
    "spyre": ((92, 2054, 3867), (101, 3780, 7378)),
    "generic": ((93, 2122, 3988), (102, 3954, 7982)),
}


def share_of_profile(
    backend: str, profile: str, planned: Collection[str], plans: Sequence[dict[str, Any]]
) -> tuple[int, int]:
    """How many of its cases were planned, and how many it has. A size of 0 says that an unknown part is absent."""
    families = [case_id.rpartition("/")[2].partition(".")[0] for case_id in planned]
    own = sum(family in FAMILIES for family in families)
    if backend in _PROFILE_SIZES and profile in PROFILES:
        size = _PROFILE_SIZES[backend][(plans[0].get("revision") or 1) >= 5][PROFILES.index(profile)]
    else:
        size = own if {*CORE_FAMILIES} - {*families} <= {"dispatch"} else 0
    selectors = ("models", "modes", "dtypes", "filter")
    is_narrowed = all(any((plan.get("selection") or {}).get(name) for name in selectors) for plan in plans)
    return own, 0 if own >= size and is_narrowed and len(plans) == 1 else size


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
    found["shipped"] = "(docs/findings.md)" in (case.get("reason") or "")
    return case | found | size_of(case.get("measurements") or {})
