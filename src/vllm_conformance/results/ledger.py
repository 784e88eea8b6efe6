"""Writes a report as the run goes, so that a killed run leaves everything it had found."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime, timezone
from pathlib import Path, PurePosixPath
from typing import Any

import filelock

from vllm_conformance.core.errors import UsageError
from vllm_conformance.core.secrets import without_secrets
from vllm_conformance.core.version import version as suite_version
from vllm_conformance.results.files import (
    EXPLAINED,
    LOGS,
    OLD_VIEWS,
    RESULTS,
    VIEWS,
    refusing_os_errors,
    replace_file,
    supersede_views,
)
from vllm_conformance.results.reader import Report, cell_of, finished_cases, read_report
from vllm_conformance.results.records import FAILURES, FORMAT, Record, to_json

_LOCK = ".lock"
# Names the logs that the report wrote, so that overwriting spares anyone else's files in logs/.
_LOG_INDEX = f"{LOGS}/index.txt"
# The fields that may quote an engine, a server or a user's file. Any other has had its secrets withheld by name.
_FREE_TEXT = (
    "message",
    "clause",
    "culprits",
    "notes",
    "problem",
    "reason",
    "link",
    "fixed",
    "entry",
    "failure",
    "left",
)


def check_vacant(directory: Path | str) -> None:
    directory = Path(directory)
    with refusing_os_errors(directory):
        if directory.exists() and not directory.is_dir():
            raise UsageError(f"{directory} is a file, and a report is a folder")
        for name in (RESULTS, *VIEWS, _LOG_INDEX):
            if (directory / name).exists():
                raise UsageError(
                    f"{directory} already holds a report ({name}); name another folder, or pass --overwrite or --resume"
                )


class Ledger:
    """The one writer of a report's folder. Get one from `create` or `resume`."""

    def __init__(self, directory: Path, lock: filelock.BaseFileLock) -> None:
        self.directory = directory
        self._lock = lock
        self._logs = _indexed_logs(directory)
        self._results = (directory / RESULTS).open("a", encoding="utf-8")

    @classmethod
    def create(cls, directory: Path | str, overwrite: bool = False) -> Ledger:
        directory = Path(directory)
        with _locking(directory) as lock:
            if not overwrite:
                check_vacant(directory)
            tensors = (f"{EXPLAINED}/{file.name}" for file in (directory / EXPLAINED).glob("*.safetensors"))
            for name in (*_indexed_logs(directory), _LOG_INDEX, *tensors, *VIEWS, *OLD_VIEWS, RESULTS):
                (directory / name).unlink(missing_ok=True)
            ledger = cls(directory, lock)
            ledger.write(_opening())
            return ledger

    @classmethod
    def resume(cls, directory: Path | str) -> Ledger:
        """Drop what the resumed run will write again: unfinished cells, problems and the end. A failure stays."""
        directory = Path(directory)
        if not (directory / RESULTS).is_file():
            raise UsageError(f"{directory} holds no {RESULTS} to resume")
        with _locking(directory) as lock:
            kept = _records_to_keep(read_report(directory)) or [_opening()]
            replace_file(directory / RESULTS, "".join(f"{to_json(record)}\n" for record in kept))
            for name in VIEWS:
                (directory / name).unlink(missing_ok=True)
            return cls(directory, lock)

    def write(self, record: Mapping[str, Any]) -> None:
        self._results.write(f"{to_json(_scrubbed(record))}\n")
        self._results.flush()

    def append_log(self, relative_path: Path | str, text: str) -> str:
        """Append to a file under logs/, named with or without that prefix. Returns its path in the report."""
        name = str(relative_path)
        if not name.startswith(f"{LOGS}/"):
            name = str(PurePosixPath(LOGS, name))
        if not _is_log(name):
            raise UsageError(f"the log {relative_path} would lie outside {self.directory / LOGS}")
        (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
        if name not in self._logs:
            self._logs.add(name)
            _append(self.directory / _LOG_INDEX, f"{name}\n")
        _append(self.directory / name, without_secrets(text))
        return name

    def close(self, interrupted: bool = False, seconds: Mapping[str, float] | None = None) -> None:
        end = {"type": "end", "finished": _now(), "interrupted": interrupted, "seconds": dict(seconds or {})}
        try:
            with self._results:
                self.write(end)
        finally:
            self._lock.release()


def supersede(directory: Path) -> None:
    """Say in an old report that a run was started in its place. Nothing of it is lost, should that run never begin."""
    if (directory / RESULTS).is_file():
        with _locking(directory) as lock:
            # A killed run may have stopped in the middle of a line, and is refused as it is.
            with (directory / RESULTS).open("rb+") as results:
                results.seek(max(0, results.seek(0, os.SEEK_END) - 1))
                if results.read(1) == b"\n":
                    results.write(f"{to_json({'type': 'superseded', 'at': _now()})}\n".encode())
            supersede_views(directory)
            lock.release()


def add_explanation(directory: Path, explanation: Record, tensors: Path) -> None:
    """It replaces an earlier one of the same case, and goes before the end, which must stay the last line."""
    with _locking(directory) as lock:
        report = read_report(directory)
        if explanation["tensors"]:
            kept = directory / explanation["tensors"]
            kept.parent.mkdir(exist_ok=True)
            Path(shutil.copyfile(tensors, kept.with_suffix(".new"))).replace(kept)
        records = [
            each for each in report.records if (each["type"], each.get("case")) != ("explanation", explanation["case"])
        ]
        records.insert(len(records) - report.ended, _scrubbed(explanation))
        records += [{"type": "superseded", "at": report.superseded}] if report.superseded else []
        replace_file(directory / RESULTS, "".join(f"{to_json(record)}\n" for record in records))
        lock.release()


@contextmanager
def _locking(directory: Path) -> Iterator[filelock.BaseFileLock]:
    """Lock the folder; the lock outlives the block unless the block fails."""
    with refusing_os_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(directory / _LOCK)
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise UsageError(f"another run is writing its report to {directory}") from None
        try:
            yield lock
        except BaseException:
            lock.release()
            raise


def _scrubbed(record: Mapping[str, Any]) -> Record:
    def scrubbed(value: object) -> object:
        if isinstance(value, list | tuple):
            return list(map(scrubbed, value))
        return without_secrets(value) if isinstance(value, str) else value

    return {name: scrubbed(value) if name in _FREE_TEXT else value for name, value in record.items()}


def _records_to_keep(report: Report) -> list[Record]:
    cases = finished_cases(report)
    cells = {cell_of(case_id) for case_id in cases}
    failed = [
        case | {"type": "earlier"} for case in report.cases if case["id"] not in cases and case["status"] in FAILURES
    ]
    return [
        record
        for record in (*report.records, *failed)
        if record["type"] not in ("problem", "scope", "end")
        and (record["type"] != "case" or record["id"] in cases)
        and (record["type"] not in ("cell", "boot") or record["cell"] in cells)
    ]


def _indexed_logs(directory: Path) -> set[str]:
    index = directory / _LOG_INDEX
    names = index.read_text(encoding="utf-8", errors="replace").splitlines() if index.is_file() else []
    return set(filter(_is_log, names))


def _is_log(name: str) -> bool:
    parts = PurePosixPath(name).parts
    return len(parts) > 1 and parts[0] == LOGS and ".." not in parts


def _append(path: Path, text: str) -> None:
    with path.open("a", encoding="utf-8", errors="replace") as file:
        file.write(text)


def _opening() -> Record:
    return {"type": "run", "format": FORMAT, "suite": suite_version(), "started": _now(), "id": uuid.uuid4().hex}


def _now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")
