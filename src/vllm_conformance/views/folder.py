"""Writes the views that are derived from results.jsonl."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from vllm_conformance.results.files import JUNIT, OLD_VIEWS, PAGE, SUMMARY, refusing_os_errors, replace_file
from vllm_conformance.results.reader import Report
from vllm_conformance.results.ruling import Ruling
from vllm_conformance.views.junit import junit_xml
from vllm_conformance.views.page import html_page
from vllm_conformance.views.summary import markdown_summary


def write_ruling(directory: Path, reports: Sequence[Report], ruling: Ruling) -> None:
    with refusing_os_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
    replace_file(directory / JUNIT, junit_xml(reports, ruling))
    replace_file(directory / SUMMARY, markdown_summary(reports, ruling))
    replace_file(directory / PAGE, html_page(reports, ruling, directory))
    for name in OLD_VIEWS:
        (directory / name).unlink(missing_ok=True)
