"""Reads results.jsonl, whole or as a killed run left it."""

from __future__ import annotations

import json
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import msgspec

from vllm_conformance.core.census import Census
from vllm_conformance.core.digests import json_digest
from vllm_conformance.core.errors import UsageError
from vllm_conformance.core.outcome_record import headline_of
from vllm_conformance.results.files import RESULTS, refusing_os_errors
from vllm_conformance.results.older import with_outcome
from vllm_conformance.results.records import FORMAT, READABLE_FORMATS, Record, check_shape, standing

MAX_REPORT_BYTES = 1 << 30
BRIEF_FROM_BYTES = 16 << 20
_OPENING = b'{"type":"run"'


@dataclass
class Report:
    directory: Path
    records: list[Record] = field(default_factory=list)
    plan: list[str] = field(default_factory=list)
    selection: Record = field(default_factory=dict)
    shard: tuple[int, int] | None = None
    environments: list[Record] = field(default_factory=list)
    cases: list[Record] = field(default_factory=list)
    cells: list[Record] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    torn: bool = False
    """The file stops in the middle of a line."""
    # The failures that a resumed run found on record and ran again, by case id.
    earlier: dict[str, Record] = field(default_factory=dict)
    # When a later run was started in its place.
    superseded: str = ""
    # Cases that passed have only the fields that a verdict needs.
    is_brief: bool = False

    @property
    def format(self) -> int:
        return int(self.records[0]["format"]) if self.records else FORMAT

    @property
    def started(self) -> str:
        return str(self.records[0].get("started") or "") if self.records else ""

    @property
    def ended(self) -> bool:
        return bool(self.records) and self.records[-1]["type"] == "end" and not self.torn

    @property
    def interrupted(self) -> bool:
        return self.ended and bool(self.records[-1].get("interrupted"))

    @property
    def fingerprint(self) -> str:
        """A copy has the same, and no other run does."""
        return json_digest(
            [self.records[:1], [[case["id"], case["status"], case.get("seconds")] for case in self.cases]]
        )

    @property
    def stand_ins(self) -> list[str]:
        """What took a device's place, if the run was a rehearsal."""
        return list(dict.fromkeys(filter(None, (each.get("rehearsal") for each in self.environments))))

    @property
    def left_out(self) -> set[str]:
        """The planned cases that the time budget had no room for."""
        return {case_id for record in self.of_type("left_out") for case_id in record["cases"]}

    @property
    def missing(self) -> list[str]:
        accounted_for = {case["id"] for case in self.cases} | self.left_out
        return [case_id for case_id in self.plan if case_id not in accounted_for]

    @cached_property
    def by_id(self) -> dict[str, Record]:
        return {case["id"]: case for case in self.cases}

    @cached_property
    def censuses(self) -> dict[tuple[str, str], Census]:
        """By cell and set-up."""
        return {(each["cell"], each["setup"]): msgspec.convert(each, Census) for each in self.of_type("census")}

    def of_type(self, kind: str) -> list[Record]:
        return [record for record in self.records if record["type"] == kind]

    def add(self, record: Record) -> None:
        if record["type"] == "superseded":
            self.superseded = str(record.get("at"))
            return
        if record["type"] in ("case", "earlier") and "clause" not in record:
            record = with_outcome(record)
        if record["type"] == "case":
            record = self._as_kept(record)
        self.records.append(record)
        match record["type"]:
            case "case":
                self.cases.append(record)
            case "earlier":
                self.earlier[record["id"]] = record
            case "cell":
                self.cells.append(record)
            case "environment":
                self.environments.append(record)
            case "census" if self.environments:
                # Some libraries are loaded only by the engine that needs them.
                identity = self.environments[-1].get("identity") or {}
                identity["libraries"] = (identity.get("libraries") or {}) | record.get("libraries", {})
            case "problem":
                self.problems.append(record["message"])
            case "plan":
                self.plan = record["cases"]
                self.selection = record.get("selection") or {}
                self.shard = tuple(record["shard"]) if record.get("shard") else None

    def _as_kept(self, case: Record) -> Record:
        earlier = self.earlier.get(case["id"])
        if earlier and standing(earlier) == "unexpected" and standing(case) != "unexpected":
            was = f"{earlier['status']}: {headline_of(earlier)}"
            return case | {"flaky": True, "problem": f"flaky: before the run was resumed, it ended in {was}"}
        if (
            self.is_brief
            and standing(case) in ("pass", "unsupported")
            and not (case.get("meetings") or case.get("culprits"))
        ):
            names = ("type", "family", "status", "message", "clause", "why")
            texts = {name: sys.intern(case[name]) for name in names if name in case}
            return {"id": case["id"], "known": case["known"], "seconds": case.get("seconds"), **texts}
        return case


def read_reports(directories: Sequence[Path | str]) -> list[Report]:
    """For a verdict. Many cases are read in brief, so that they fit in memory and their page opens."""
    files = (Path(each, RESULTS) for each in directories)
    brief = sum(file.stat().st_size for file in files if file.is_file()) > BRIEF_FROM_BYTES
    return [read_report(each, brief) for each in directories]


def read_report(directory: Path | str, brief: bool = False) -> Report:
    report = Report(Path(directory), is_brief=brief)
    path = report.directory / RESULTS
    with refusing_os_errors(path):
        _check_readable(path)
        with path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    _take_line(report, line)
                except (ValueError, RecursionError) as error:
                    raise UsageError(f"{path}:{number}: {error}") from error
    return report


def finished_cases(report: Report) -> set[str]:
    """The ids in those cells whose planned cases are all there, once each."""
    recorded = Counter(case["id"] for case in report.cases)
    unfinished = {cell_of(case_id) for case_id in report.plan if recorded[case_id] != 1}
    return {case_id for case_id in report.plan if cell_of(case_id) not in unfinished}


def cell_of(case_id: str) -> str:
    return case_id.rpartition("/")[0]


def backend_of(case_id: str) -> str:
    return case_id.partition("/")[0]


def _check_readable(path: Path) -> None:
    directory = path.parent
    if directory.is_file():
        raise UsageError(f"{directory} is a file; name the folder that holds {RESULTS}")
    if not directory.is_dir():
        raise UsageError(f"{directory}: no such folder")
    if not path.is_file():
        nested = any(directory.glob(f"*/{RESULTS}"))
        hint = f"; its subfolders do, so name them: {directory}/*" if nested else ""
        raise UsageError(f"{directory} holds no {RESULTS}{hint}")
    if path.stat().st_size > MAX_REPORT_BYTES:
        raise UsageError(f"{path} is larger than the limit for a report, {MAX_REPORT_BYTES >> 20} MiB")


def _take_line(report: Report, line: bytes) -> None:
    if line.isspace():
        return
    try:
        record = json.loads(line.decode("utf-8-sig"))
    except ValueError as error:
        if not line.endswith(b"\n") and (report.records or _starts_a_report(line)):
            report.torn = True
            return
        what = "a damaged report" if report.records else "not a report"
        raise ValueError(f"{what}: the line is not JSON in UTF-8 ({error})") from error
    if not report.records:
        _check_opening(record)
    check_shape(record)
    report.add(record)


def _starts_a_report(fragment: bytes) -> bool:
    return _OPENING.startswith(fragment.replace(b" ", b"")[: len(_OPENING)])


def _check_opening(record: object) -> None:
    if not isinstance(record, dict) or record.get("type") != "run":
        raise ValueError("not a report: it does not start with a record of type 'run'")
    if record.get("format") not in READABLE_FORMATS:
        raise ValueError(
            f"the report has format {record.get('format')!r} and this vllm-conformance reads "
            f"formats up to {FORMAT}; a newer format needs a newer vllm-conformance"
        )
