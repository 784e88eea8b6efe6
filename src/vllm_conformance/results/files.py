"""The files of a report's folder, and how one is replaced."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vllm_conformance.core.errors import UsageError

RESULTS = "results.jsonl"
JUNIT = "junit.xml"
PAGE = "report.html"
SUMMARY = "summary.md"
VIEWS = (JUNIT, PAGE, SUMMARY)
LOGS = "logs"


@contextmanager
def refusing_os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"{error.filename or path}: {error.strerror}") from error


def replace_file(path: Path, text: str) -> None:
    """Whenever the process dies, `path` holds either all of the old text or all of the new."""
    unfinished = path.with_name(f".{path.name}.new")
    with refusing_os_errors(path):
        unfinished.write_text(text, encoding="utf-8")
        unfinished.replace(path)
