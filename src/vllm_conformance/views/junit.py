"""JUnit XML for a CI server: red exactly where the verdict is."""

from __future__ import annotations

from collections.abc import Sequence
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from vllm_conformance.results.reader import Report, backend_of
from vllm_conformance.results.records import Record, standing
from vllm_conformance.results.ruling import Verdict
from vllm_conformance.results.text import first_line, printable
from vllm_conformance.views.matrix import missing_cases


def junit_xml(reports: Sequence[Report], verdict: Verdict) -> str:
    suites: dict[str, list[Element]] = {}
    for report in reports:
        for case in report.cases:
            suites.setdefault(backend_of(case["id"]), []).append(_recorded(case))
        for case_id in missing_cases(report):
            element = _testcase(case_id)
            _outcome(element, "error", "missing", "planned, but not in the report")
            suites.setdefault(backend_of(case_id), []).append(element)

    # CI servers show the names of suites and cases, and seldom anything else.
    mark = " (rehearsal)" if any(report.stand_ins for report in reports) else ""
    # A cut report or an expired entry belongs to no case, and must still turn the job red.
    overall = Element("testcase", classname="vllm-conformance", name=f"verdict{mark}")
    if not verdict.holds:
        _outcome(overall, "failure", "verdict", "\n".join(verdict.lines))

    root = Element("testsuites", name=f"vllm-conformance{mark}")
    for name, elements in [*sorted(suites.items()), ("verdict", [overall])]:
        suite = SubElement(root, "testsuite", name=printable(name) + mark)
        suite.extend(elements)
        _count(suite)
    _count(root)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _testcase(case_id: str) -> Element:
    *cell, requirement = printable(case_id).split("/")
    return Element("testcase", classname=".".join(cell), name=requirement)


def _recorded(case: Record) -> Element:
    element = _testcase(case["id"])
    element.set("time", f"{case.get('seconds') or 0:.3f}")
    how, status = standing(case), case["status"]
    if how == "unexpected":
        parts = (case["message"], case.get("problem"), case.get("reproduce"))
        text = "\n\n".join(part for part in parts if part)
        _outcome(element, "error" if status == "error" else "failure", status, text)
    elif how == "known":
        _outcome(element, "skipped", "known", f"known {status}: {case.get('reason') or ''}\n{case['message']}")
    elif how == "unsupported":
        _outcome(element, "skipped", status, case["message"])
    return element


def _outcome(testcase: Element, tag: str, kind: str, text: str) -> None:
    text = printable(text)
    SubElement(testcase, tag, type=kind, message=first_line(text)).text = text


def _count(parent: Element) -> None:
    for name, tag in {
        "tests": "testcase",
        "failures": "failure",
        "errors": "error",
        "skipped": "skipped",
    }.items():
        parent.set(name, str(sum(1 for _ in parent.iter(tag))))
    parent.set("time", f"{sum(float(each.get('time', 0)) for each in parent.iter('testcase')):.3f}")
