"""Writes the views of one run beside its results."""

from __future__ import annotations

from pathlib import Path

from vllm_conformance.gate.rule import rule
from vllm_conformance.results.reader import Report, read_reports
from vllm_conformance.results.ruling import Ruling
from vllm_conformance.views.folder import write_ruling


def write_views(directory: Path | str) -> tuple[Report, Ruling]:
    reports = read_reports([directory])
    write_ruling(Path(directory), reports, ruling := rule(reports, some_shards=True))
    return reports[0], ruling
