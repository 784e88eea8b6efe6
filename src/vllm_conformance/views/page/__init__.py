"""One HTML file that needs nothing else. Report text reaches it as JSON, and the DOM only as text nodes."""

from __future__ import annotations

import base64
import hashlib
import html
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path, PurePosixPath
from string import Template
from urllib.parse import quote

from vllm_conformance.results.reader import Report
from vllm_conformance.results.records import Record, standing, to_json
from vllm_conformance.results.ruling import Ruling
from vllm_conformance.results.text import printable
from vllm_conformance.views.matrix import Matrix, matrices, missing_cases
from vllm_conformance.views.summary import terminal_summary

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
    distinct = {to_json(each): each for each in environments if each.get("backend") == matrix.backend}
    return {
        "name": matrix.backend,
        "subject": matrix.subject,
        "models": matrix.models,
        "modes": matrix.modes,
        "environments": list(distinct.values()),
    }


def _cases(report: Report, location: Path) -> list[Record]:
    folder = os.path.relpath(report.directory, location)
    missing = [{"id": each, "status": "missing", "standing": "missing"} for each in missing_cases(report)]
    return [_case(case, folder) for case in report.cases] + missing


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
