"""Reads a baseline's reports for the plan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from vllm_conformance.core.cases import CaseId
from vllm_conformance.core.digests import json_digest
from vllm_conformance.planning.durations import EngineId, shipped_durations
from vllm_conformance.planning.hindsight import Hindsight
from vllm_conformance.planning.selection import Selection
from vllm_conformance.results.reader import Report, read_reports
from vllm_conformance.results.records import standing


def with_hindsight(selection: Selection, folders: Sequence[str]) -> Selection:
    return replace(selection, hindsight=read_hindsight(folders)) if folders else selection


def first_boots(reports: Sequence[Report]) -> dict[EngineId, float]:
    return {
        EngineId(cell["cell"], cell.get("setup") or ""): cell.get("boot_seconds") or 0.0
        for report in reports
        for cell in reversed(report.cells)
    }


def read_hindsight(folders: Sequence[str]) -> Hindsight:
    # In an order of their own, as each shard may be given them in another.
    reports = sorted(read_reports(folders), key=lambda report: (report.plan[:1], report.started))
    cases = {CaseId.parse(case["id"]): case for report in reports for case in report.cases}
    seconds = {case_id: case.get("seconds") or 0.0 for case_id, case in cases.items()}
    sources = (line for report in reports for record in report.of_type("sources") for line in record["files"])
    return Hindsight(
        json_digest([(str(case_id), spent) for case_id, spent in seconds.items()]),
        shipped_durations().fitted(seconds, first_boots(reports)),
        frozenset(case_id for case_id, case in cases.items() if standing(case) == "unexpected"),
        {name: checksum for checksum, _, name in (line.partition(" ") for line in sources)},
    )
