"""Reads a baseline's reports for the plan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from vllm_conformance.core.cases import CaseId
from vllm_conformance.core.digests import json_digest
from vllm_conformance.planning.cases import EngineId
from vllm_conformance.planning.discovery import all_requirements
from vllm_conformance.planning.durations import Durations, shipped_durations
from vllm_conformance.planning.features import PLAIN
from vllm_conformance.planning.hindsight import Hindsight
from vllm_conformance.planning.selection import Selection
from vllm_conformance.results.reader import Report, read_reports
from vllm_conformance.results.records import Record, standing


class Ran(NamedTuple):
    id: CaseId
    engine: EngineId


def with_hindsight(selection: Selection, folders: Sequence[str]) -> Selection:
    return replace(selection, hindsight=read_hindsight(folders)) if folders else selection


def fitted_to(reports: Sequence[Report], durations: Durations) -> Durations:
    """What a host turned away at once takes its time on another."""
    boots = {
        EngineId(cell["cell"], cell.get("setup") or ""): cell.get("boot_seconds") or 0.0
        for report in reports
        for cell in reversed(report.cells)
    }
    served = (case for report in reports for case in report.cases if case["status"] not in ("unsupported", "blocked"))
    return durations.fitted([(_ran(case), case.get("seconds") or 0.0) for case in served], boots)


def _ran(case: Record) -> Ran:
    case_id = CaseId.parse(case["id"])
    requirement = all_requirements().get(case_id.requirement)
    return Ran(
        case_id, EngineId(*case.get("engine") or (case_id.cell, (requirement.setup if requirement else PLAIN).name))
    )


def read_hindsight(folders: Sequence[str]) -> Hindsight:
    # In an order of their own, as each shard may be given them in another.
    reports = sorted(read_reports(folders), key=lambda report: (report.plan[:1], report.started))
    cases = [case for report in reports for case in report.cases]
    return Hindsight(
        json_digest([(case["id"], case.get("seconds") or 0.0) for case in cases]),
        fitted_to(reports, shipped_durations()),
        frozenset(CaseId.parse(case["id"]) for case in cases if standing(case) == "unexpected"),
    )
