"""Writes the views that are derived from results.jsonl."""

from __future__ import annotations

from pathlib import Path

from vllm_conformance.report.files import JUNIT, SUMMARY, replace_file
from vllm_conformance.report.junit import junit_xml
from vllm_conformance.report.matrix import markdown_matrix
from vllm_conformance.report.reader import read_report
from vllm_conformance.report.verdict import judge_run


def write_views(directory: Path | str) -> None:
    report = read_report(directory)
    replace_file(report.directory / JUNIT, junit_xml([report], judge_run(report)))
    replace_file(report.directory / SUMMARY, markdown_matrix([report]) + "\n")
