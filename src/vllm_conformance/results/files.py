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
OLD_VIEWS = tuple(f"{name}.superseded" for name in VIEWS)
_NOTICE = "These results are superseded: a later command was started in their place, and it gave no verdict."
_NOTICES = {
    JUNIT: '<testsuites><testsuite name="verdict" tests="1" failures="1">'
    f'<testcase classname="vllm-conformance" name="verdict"><failure message="{_NOTICE}"/></testcase>'
    "</testsuite></testsuites>\n",
    PAGE: f"<!doctype html><title>vLLM conformance</title><p>{_NOTICE}\n",
    SUMMARY: f"## vLLM conformance\n\n**{_NOTICE}**\n",
}
LOGS = "logs"
EXPLAINED = "explained"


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


def supersede_views(directory: Path) -> None:
    """Each is put aside under another name, and a notice takes its place."""
    with refusing_os_errors(directory):
        for name, old in zip(VIEWS, OLD_VIEWS, strict=True):
            view, notice = directory / name, _NOTICES[name]
            if view.is_file() and view.stat().st_size != len(notice):
                view.replace(directory / old)
                view.write_text(notice, encoding="utf-8")
