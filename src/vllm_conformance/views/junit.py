"""JUnit XML for a CI server: red exactly where the verdict is."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement
from xml.sax.saxutils import quoteattr

from vllm_conformance.core.outcome_record import headline_of
from vllm_conformance.results.reader import Report, backend_of
from vllm_conformance.results.records import Record, standing
from vllm_conformance.results.ruling import Ruling
from vllm_conformance.results.text import printable


def junit_xml(reports: Sequence[Report], ruling: Ruling) -> str:
    causes = {case["id"]: str(cause) for cause in ruling.causes for case in cause.cases}
    suites: defaultdict[str, _Suite] = defaultdict(_Suite)
    for report in reports:
        for case in report.cases:
            suites[backend_of(case["id"])].add(_recorded(case, causes.get(case["id"], "")))
        for case_id in report.missing:
            element = _testcase(case_id)
            _outcome(element, "error", "missing", "planned, but not in the report")
            suites[backend_of(case_id)].add(element)
        for case_id in sorted(report.left_out):
            element = _testcase(case_id)
            _outcome(element, "skipped", "left out", "The time budget had no room for it.")
            suites[backend_of(case_id)].add(element)

    # CI servers show the names of suites and cases, and seldom anything else.
    mark = " (rehearsal)" if any(report.stand_ins for report in reports) else ""
    # A cut report or an expired entry belongs to no case, and must still turn the job red.
    overall, first = Element("testcase", classname="vllm-conformance", name=f"verdict{mark}"), _Suite()
    if not ruling.verdict.yes:
        _outcome(overall, "failure", "verdict", str(ruling.verdict), "\n".join(ruling.objections))
    SubElement(overall, "system-out").text = printable(str(ruling.verdict))
    first.add(overall)

    everything = [("verdict", first), *sorted(suites.items())]
    total = sum((suite.counts for _, suite in everything), Counter[str]())
    lines = ['<?xml version="1.0" encoding="utf-8"?>', _opening("testsuites", f"vllm-conformance{mark}", total)]
    for name, suite in everything:
        lines += [_opening("testsuite", printable(name) + mark, suite.counts), *suite.lines, "</testsuite>"]
    return "\n".join([*lines, "</testsuites>", ""])


@dataclass
class _Suite:
    """Its cases are kept as text, since a tree of them all would take several times the memory."""

    lines: list[str] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)

    def add(self, testcase: Element) -> None:
        self.lines.append(ElementTree.tostring(testcase, encoding="unicode"))
        self.counts.update(each.tag for each in testcase.iter())
        self.counts["milliseconds"] += round(1000 * float(testcase.get("time", 0)))


def _opening(tag: str, name: str, counts: Counter[str]) -> str:
    tags = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
    numbers = " ".join(f'{attribute}="{counts[counted]}"' for attribute, counted in tags.items())
    return f'<{tag} name={quoteattr(name)} {numbers} time="{counts["milliseconds"] / 1000:.3f}">'


def _testcase(case_id: str) -> Element:
    *cell, requirement = printable(case_id).split("/")
    return Element("testcase", classname=".".join(cell), name=requirement)


def _recorded(case: Record, cause: str) -> Element:
    element = _testcase(case["id"])
    element.set("time", f"{case.get('seconds') or 0:.3f}")
    how, status = standing(case), case["status"]
    if how == "unexpected":
        parts = (case["message"], case.get("problem"), case.get("reproduce"))
        text = "\n\n".join(part for part in parts if part)
        _outcome(
            element,
            "error" if status == "error" else "failure",
            status,
            cause,
            text,
        )
    elif how in ("known", "upstream"):
        gist = f"known {status}: {case.get('reason') or ''}"
        _outcome(element, "skipped", "known", gist, f"{gist}\n{case['message']}")
    elif how == "unsupported":
        _outcome(element, "skipped", status, headline_of(case), case["message"])
    return element


def _outcome(testcase: Element, tag: str, kind: str, gist: str, text: str = "") -> None:
    SubElement(testcase, tag, type=kind, message=printable(gist)).text = printable(text or gist)
