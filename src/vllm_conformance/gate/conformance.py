"""Whether reports show conformance."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from vllm_conformance.core.cases import CORE_FAMILIES, FAMILIES
from vllm_conformance.gate.proof import by_family, cases_by_backend, served
from vllm_conformance.gate.verdict import caveats
from vllm_conformance.results.reader import Report
from vllm_conformance.results.records import Record, standing
from vllm_conformance.results.text import counted, some_of


def conformance(reports: Sequence[Report], refused: bool, scope: str, narrowed: Sequence[str]) -> str:
    """`scope` says what the reports were held to, and `narrowed` how they fall short of a whole profile."""
    backends = cases_by_backend(reports)
    standings = Counter(standing(case) for cases in backends.values() for case in cases)
    facts = [f"{standings['pass']:,} of {counted(standings.total(), 'case')} passed, {scope}"]
    if standings["upstream"]:
        facts.append(f"{standings['upstream']:,} met known faults of vLLM")
    if standings["unsupported"]:
        names = [name for cases in backends.values() for name in _unsupported_names(cases)]
        facts.append(f"{standings['unsupported']:,} unsupported, so not proved: {some_of(list(dict.fromkeys(names)))}")

    objections = {backend: " and ".join(_objections(cases)) for backend, cases in backends.items()}
    reasons = []
    if refused:
        reasons = ["the reports were refused"]
    elif limits := [*caveats(reports), *narrowed]:
        reasons = [f"the evidence {limit}" for limit in limits]
        reasons += [f"{name} has {why}" for name, why in objections.items() if why]
    elif any(objections.values()):
        reasons = [f"{name} has {why}" if why else f"{name} conforms" for name, why in objections.items()]
    elif any(report.problems for report in reports):
        reasons = ["the run reported problems"]
    return f"Conformant: {'no' if reasons else 'yes'} ({'; '.join([*reasons, *facts])})"


def _objections(cases: Sequence[Record]) -> Iterator[str]:
    standings = Counter(map(standing, cases))
    if standings["unexpected"]:
        yield counted(standings["unexpected"], "unexpected result")
    if standings["known"]:
        yield counted(standings["known"], "known failure")
    if core := [family for family in _removed_families(cases) if family in CORE_FAMILIES]:
        yield f"limits that remove the core {'family' if len(core) == 1 else 'families'} {', '.join(core)}"
    # Checks that a vendor adds must not outweigh the suite's own.
    own = [standing(case) for case in cases if case["family"] in FAMILIES]
    if 2 * own.count("unsupported") > len(own):
        yield f"limits that remove most of its cases ({own.count('unsupported'):,} of {len(own):,})"


def _removed_families(cases: Sequence[Record]) -> list[str]:
    families = by_family(cases)
    return [name for name, own in families.items() if all(standing(case) == "unsupported" for case in served(own))]


def _unsupported_names(cases: Sequence[Record]) -> list[str]:
    """Whole families first, then the requirements that the other families lose a case of."""
    removed = _removed_families(cases)
    unsupported = (case for case in cases if standing(case) == "unsupported")
    return [*removed, *(_requirement(case) for case in unsupported if case["family"] not in removed)]


def _requirement(case: Record) -> str:
    return str(case["id"]).rpartition("/")[2]
