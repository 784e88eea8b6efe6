"""One HTML file that needs nothing else. Report text reaches it as JSON, and the DOM only as text nodes."""

from __future__ import annotations

import base64
import hashlib
import html
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path, PurePosixPath
from string import Template
from urllib.parse import quote

from vllm_conformance.core.documents import converted
from vllm_conformance.results.explanation import Explanation
from vllm_conformance.results.reader import Report
from vllm_conformance.results.records import Record, standing, to_json
from vllm_conformance.results.ruling import Ruling
from vllm_conformance.results.text import printable
from vllm_conformance.views.matrix import Matrix, matrices
from vllm_conformance.views.summary import terminal_summary
from vllm_conformance.views.tables import tables

_COPIED_FIELDS = ("id", "status", "reason", "problem", "reproduce", "seconds", "notes", "measurements")


def html_page(reports: Sequence[Report], ruling: Ruling, location: Path) -> str:
    """`location` is the folder that the page will lie in; links to logs are relative to it."""
    starts = [str(run["started"]) for report in reports for run in report.of_type("run") if "started" in run]
    data = {
        "started": min(starts, default=""),
        "reports": len(reports),
        "answers": [asdict(answer) for answer in ruling.answers],
        "findings": [asdict(section) for section in ruling.sections],
        "backends": [_backend(matrix, reports) for matrix in matrices(reports)],
        "cases": [case for report in reports for case in _cases(report, location)],
        "passed": _passed_in_brief(reports),
        "tables": [asdict(table) for table in tables(reports)],
        "cells": [cell for report in reports for cell in report.cells],
        "boots": [boot for report in reports for boot in report.of_type("boot")],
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


def _cases(report: Report, location: Path) -> list[Record]:
    folder = os.path.relpath(report.directory, location)
    missing = [{"id": each, "status": "missing", "standing": "missing"} for each in report.missing]
    explained = {each["case"]: _explanation(each) for each in report.of_type("explanation")}
    listed = (case for case in report.cases if not (report.is_brief and standing(case) == "pass"))
    return [_case(case, folder) | explained.get(case["id"], {}) for case in listed] + missing


def _passed_in_brief(reports: Sequence[Report]) -> dict[str, list[str]]:
    """By cell, the requirements alone."""
    passed: dict[str, list[str]] = {}
    for case in (case for report in reports if report.is_brief for case in report.cases if standing(case) == "pass"):
        cell, _, requirement = case["id"].rpartition("/")
        passed.setdefault(cell, []).append(sys.intern(requirement))
    return passed


def _explanation(record: Record) -> Record:
    explanation = converted(record, Explanation)
    by_layer = {"x": "layer", "y": "largest error of a module, over its limit", "limit": 1}
    plot = by_layer | {"values": [_rounded(value) for value in explanation.error_by_layer]}
    return {"explanation": printable("\n".join(explanation.lines())), "layers": plot if plot["values"] else None}


def _case(case: Record, folder: str) -> Record:
    shown = {name: case.get(name) for name in _COPIED_FIELDS}
    shown |= {"standing": standing(case), "message": printable(case["message"])}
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
