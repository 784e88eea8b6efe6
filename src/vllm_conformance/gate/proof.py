"""What a run's cases prove, and what they leave unproved."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import combinations

from vllm_conformance.core.cases import CORE_FAMILIES, FAMILIES
from vllm_conformance.core.errors import OtherMode
from vllm_conformance.core.meetings import spelt
from vllm_conformance.core.unsupported import Reason
from vllm_conformance.results.reader import Report, backend_of
from vllm_conformance.results.records import Record, standing
from vllm_conformance.results.text import counted, some_of

_PROVING = ("pass", "fail", "crash", "timeout")
_READ_SOURCE = ("/dispatch.source", "/dispatch.installed-source")
NOTHING_PROVED = "nothing was proved: no case got an answer from an engine"
_WAY_OUT = 'See "What the reference cannot follow" in docs/method.md.'
UNDECLARED = "Refused, and not declared"


def cases_by_backend(reports: Sequence[Report]) -> dict[str, list[Record]]:
    found: defaultdict[str, list[Record]] = defaultdict(list)
    for report in reports:
        for case in report.cases:
            found[backend_of(case["id"])].append(case)
    return dict(sorted(found.items()))


def by_family(cases: Iterable[Record]) -> dict[str, list[Record]]:
    families: defaultdict[str, list[Record]] = defaultdict(list)
    for case in cases:
        families[case["family"]].append(case)
    return families


def proves_something(cases: Iterable[Record]) -> bool:
    return any(case["status"] in _PROVING for case in served(cases))


def served(cases: Iterable[Record]) -> list[Record]:
    """Reading source serves no request, so it counts only where there is nothing else."""
    everything = list(cases)
    return [case for case in everything if not case["id"].endswith(_READ_SOURCE)] or everything


def missing_proof(reports: Sequence[Report], is_part: bool = False) -> list[str]:
    """Why the reports hold too little evidence for a verdict. `is_part` says that other shards may have the rest."""
    backends = cases_by_backend(reports)
    named = {check.partition(".")[0] for report in reports for check in report.selection.get("checks") or ()}
    lines = [] if backends else [NOTHING_PROVED]
    for backend, cases in backends.items():
        if not proves_something(cases):
            lines.append(f"{backend}: {NOTHING_PROVED}")
            continue
        for family, own in by_family(cases).items():
            if family not in CORE_FAMILIES or proves_something(own):
                continue
            if causes := [case for case in served(own) if not _is_foreseen(case, family in named, is_part)]:
                lines.append(f"{backend}: the core family {family} was proved on no model. {causes[0]['clause']}")
    return [*unjudged(reports, named=True), *lines]


def unjudged(reports: Sequence[Report], named: bool) -> list[str]:
    """The models whose cases can pass whatever they compute. Another model's proof says nothing of these."""
    models: defaultdict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for report in reports:
        if bool(report.selection.get("models")) == named:
            for case in (case for case in report.cases if case.get("why") == Reason.REFERENCE.why):
                models[backend_of(case["id"]), case["clause"]][_model_of(case)] = None
    return [
        f"{backend}: the output of {some_of(list(names))} was not judged. {clause} {_WAY_OUT}"
        for (backend, clause), names in models.items()
    ]


def unserved(reports: Sequence[Report]) -> list[str]:
    """The models that no engine served, such as a plugin's own, which a long table would hide."""
    lines = []
    for backend, cases in cases_by_backend(reports).items():
        tried = {_model_of(case) for case in served(cases) if case["status"] != "unsupported"}
        if absent := list(dict.fromkeys(_model_of(case) for case in served(cases) if _model_of(case) not in tried)):
            lines.append(f'{backend}: every case of {some_of(absent)} is unsupported, and "Not proved" says why')
    return lines


def modes_not_run(reports: Sequence[Report]) -> list[str]:
    cells = (case["id"].rpartition("/")[0] for report in reports for case in report.cases if _ran_otherwise(case))
    return [f"{cell}: the mode did not serve, so the passes there do not prove it" for cell in cells]


def _ran_otherwise(case: Record) -> bool:
    return case["id"].endswith("/mode.execution") and case.get("kind") == OtherMode.kind


def _model_of(case: Record) -> str:
    return str(case["id"].split("/")[1])


def _is_foreseen(case: Record, is_named: bool, is_part: bool) -> bool:
    """A family that the backend or an endpoint cannot have is not selected, unless it is asked for by name."""
    if is_part:
        return case.get("why") not in (Reason.ARGUMENTS.why, Reason.REFERENCE.why)
    return not is_named and case.get("why") in (Reason.DECLARED.why, Reason.ENDPOINT.why)


def undeclared(reports: Sequence[Report]) -> list[str]:
    return _unsupported(reports, refused=True)


def not_proved(reports: Sequence[Report]) -> list[str]:
    """The other unsupported cases by their reason, and the families that have no case."""
    lines = _unsupported(reports, refused=False)
    for backend, cases in cases_by_backend(reports).items():
        if absent := [family for family in FAMILIES if family not in by_family(cases)]:
            lines.append(f"{backend}: there is no case of {', '.join(absent)}")
    return lines


def never_together(reports: Sequence[Report]) -> list[str]:
    lines = []
    for backend, cases in cases_by_backend(reports).items():
        meetings = [meeting for case in cases for meeting in case.get("meetings") or ()]
        met = {pair for each in meetings if each["outcome"] == "right" for pair in combinations(sorted(each["of"]), 2)}
        if unmet := {tuple(sorted(each["of"])) for each in meetings if each["outcome"] == "apart"} - met:
            lines.append(f"{backend}: never served together: {', '.join(map(spelt, sorted(unmet)))}")
    return lines


def _unsupported(reports: Sequence[Report], refused: bool) -> list[str]:
    groups: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for backend, cases in cases_by_backend(reports).items():
        for case in cases:
            if standing(case) == "unsupported" and (case.get("why") == Reason.REFUSED.why) == refused:
                groups[backend, case["clause"]].append(case["id"].rpartition("/")[2])
    return [
        f"{backend}: {counted(len(names), 'unsupported case')} of {some_of(list(dict.fromkeys(names)))}: {clause}"
        for (backend, clause), names in groups.items()
    ]
