"""One HTML file that needs nothing else. Report text reaches it as JSON, and the DOM only as text nodes."""

from __future__ import annotations

import base64
import hashlib
import heapq
import html
import json
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path, PurePosixPath
from string import Template
from urllib.parse import quote

from vllm_conformance.core.documents import converted
from vllm_conformance.core.outcome_record import headline_of
from vllm_conformance.results.explanation import Explanation
from vllm_conformance.results.reader import Report
from vllm_conformance.results.records import STANDINGS, Record, standing, to_json
from vllm_conformance.results.ruling import Cause, Ruling
from vllm_conformance.results.text import printable
from vllm_conformance.views.matrix import Matrix, matrices
from vllm_conformance.views.summary import MOST_CAUSES, terminal_summary
from vllm_conformance.views.tables import tables

_COPIED_FIELDS = ("id", "status", "reason", "problem", "reproduce", "seconds", "notes", "measurements")
# The others are shown in brief, so that a page opens in about a second however large the report is.
MOST_IN_FULL, FIRST_OF_A_CAUSE, MOST_NAMED = 2000, 5, 50


def html_page(reports: Sequence[Report], ruling: Ruling, location: Path) -> str:
    """`location` is the folder that the page will lie in; links to logs are relative to it."""
    starts = [str(run["started"]) for report in reports for run in report.of_type("run") if "started" in run]
    in_full = _in_full(reports, ruling)
    data = {
        "started": min(starts, default=""),
        "reports": len(reports),
        "verdict": asdict(ruling.verdict),
        "causes": [_cause(cause) for cause in ruling.causes[:MOST_CAUSES]],
        "findings": [asdict(section) for section in ruling.sections],
        "backends": [_backend(matrix, reports) for matrix in matrices(reports)],
        "cases": [case for report in reports for case in _cases(report, location, in_full)],
        "brief": _in_brief(reports, in_full),
        "tables": [asdict(table) for table in tables(reports)],
        **_engines(reports),
    }
    style, script = _asset("page.css"), _asset("plot.js") + _asset("page.js")
    return Template(_asset("page.html")).substitute(
        policy=f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}",
        style=style,
        script=script,
        plain=html.escape(terminal_summary(reports, ruling)),
        # With no "<" left, nothing in the data can close its script element.
        data=to_json(data).replace("<", "\\u003c"),
    )


def _backend(matrix: Matrix, reports: Sequence[Report]) -> Record:
    environments = (each for report in reports for each in report.environments)
    own = ({**each, "cpu_flags": None} for each in environments if each.get("backend") == matrix.backend)
    distinct = {to_json(each): each for each in own}
    return {
        "name": matrix.backend,
        "subject": matrix.subject,
        "models": matrix.models,
        "modes": matrix.modes,
        "environments": list(distinct.values()),
    }


def _cause(cause: Cause) -> Record:
    ids = [case["id"] for case in cause.cases[:MOST_NAMED]]
    return {"words": printable(cause.words), "owner": asdict(cause.owner), "count": len(cause.cases), "cases": ids}


def _in_full(reports: Sequence[Report], ruling: Ruling) -> set[str]:
    """The worst standings come first. Within each, every cause has a case before any has a second."""
    explained = {each["case"] for report in reports for each in report.of_type("explanation")}
    explained |= {cause.cases[0]["id"] for cause in ruling.causes}
    turns: Counter[object] = Counter()
    ranked = []
    for report in reports:
        for case in (case for case in report.cases if not (report.is_brief and standing(case) == "pass")):
            turns[cause := (standing(case), case.get("reason") or case.get("clause"), case.get("place"))] += 1
            late = turns[cause] > FIRST_OF_A_CAUSE
            ranked.append(
                (case["id"] not in explained, late, STANDINGS.index(standing(case)), turns[cause], case["id"])
            )
    return {rank[-1] for rank in heapq.nsmallest(MOST_IN_FULL, ranked)}


def _cases(report: Report, location: Path, in_full: Container[str]) -> list[Record]:
    folder = os.path.relpath(report.directory, location)
    explained = {each["case"]: _explanation(each) for each in report.of_type("explanation")}
    return [_case(case, folder) | explained.get(case["id"], {}) for case in report.cases if case["id"] in in_full]


def _in_brief(reports: Sequence[Report], in_full: Container[str]) -> list[Record]:
    """What cases have in common stands once, with their requirements by cell."""
    groups: defaultdict[tuple[str, ...], defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for report in reports:
        briefs = [(each, ("missing", "missing", "", "")) for each in report.missing]
        briefs += [
            (case["id"], (case["status"], standing(case), printable(headline_of(case)), case.get("reason") or ""))
            for case in report.cases
            if case["id"] not in in_full
        ]
        for case_id, alike in briefs:
            cell, _, requirement = case_id.rpartition("/")
            groups[alike][cell].append(sys.intern(requirement))
    names = ("status", "standing", "gist", "reason")
    return [{"alike": dict(zip(names, alike, strict=True)), "cells": cells} for alike, cells in groups.items()]


def _engines(reports: Sequence[Report]) -> Record:
    """Engines are mostly alike, so each row of their tables stands once and they hold its number."""
    rows: dict[str, int] = {}

    def numbered(pairs: Iterable[tuple[str, object]]) -> list[int]:
        return [rows.setdefault(to_json(pair), len(rows)) for pair in pairs]

    boots = [
        [boot["cell"], boot.get("setup"), bool(boot.get("resolved")), numbered(_settings(boot))]
        for report in reports
        for boot in report.of_type("boot")
    ]
    cells = [
        [cell["cell"], cell.get("setup"), _rounded(cell.get("boot_seconds")), _step_times(cell)]
        for report in reports
        for cell in report.cells
    ]
    return {"rows": [json.loads(row) for row in rows], "boots": boots, "cells": cells}


def _settings(boot: Record) -> Iterator[tuple[str, object]]:
    for word, field in (("given", "arguments"), ("resolved", "resolved"), ("changed", "changes")):
        yield from ((f"{word} {name}", value) for name, value in (boot.get(field) or {}).items())


def _step_times(cell: Record) -> list[list[object]]:
    steps = (cell.get("steps") or {}).items()
    return [[traffic, _rounded(times.get("median")), _rounded(times.get("worst"))] for traffic, times in steps]


def _explanation(record: Record) -> Record:
    explanation = converted(record, Explanation)
    by_layer = {"x": "layer", "y": "largest error of a module, over its limit", "limit": 1}
    plot = by_layer | {"values": [_rounded(value) for value in explanation.error_by_layer]}
    return {"explanation": printable("\n".join(explanation.lines())), "layers": plot if plot["values"] else None}


def _case(case: Record, folder: str) -> Record:
    shown = {name: case.get(name) for name in _COPIED_FIELDS}
    shown |= {"standing": standing(case), "message": printable(case["message"]), "gist": printable(headline_of(case))}
    if (case.get("link") or "").lower().startswith(("https://", "http://")):
        shown["link"] = case["link"]
    log = PurePosixPath(case.get("log") or "")
    if log.parts and not log.is_absolute() and ".." not in log.parts:
        shown["log"] = quote(f"{folder}/{log}", errors="replace")
    plot = case.get("plot") or {}
    if isinstance(plot.get("values"), list):
        values = [_rounded(value) for value in plot["values"]]
        shown["plot"] = {**plot, "limit": _rounded(plot.get("limit")), "values": values}
    return {name: value for name, value in shown.items() if value}


def _rounded(value: object) -> float | None:
    # Plots are most of the page's weight.
    return float(f"{value:.4g}") if isinstance(value, int | float) else None


def _asset(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
