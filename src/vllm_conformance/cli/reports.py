"""The commands that work from saved reports. Each returns its exit status or raises UsageError."""

from __future__ import annotations

import io
import sys
from collections.abc import Sequence
from datetime import date
from functools import partial
from pathlib import Path
from typing import Literal

from vllm_conformance.causes.grouping import causes_in
from vllm_conformance.core.errors import UsageError
from vllm_conformance.gate.devices import tell_devices_apart
from vllm_conformance.gate.excusing import accepts, excuse
from vllm_conformance.gate.losses import as_causes, losses
from vllm_conformance.gate.rule import rule
from vllm_conformance.results.files import RESULTS, supersede_views
from vllm_conformance.results.known import load_known_failures
from vllm_conformance.results.known.draft import draft as draft_entries
from vllm_conformance.results.reader import Report, read_reports
from vllm_conformance.views.folder import write_ruling
from vllm_conformance.views.junit import junit_xml
from vllm_conformance.views.page import html_page
from vllm_conformance.views.summary import markdown_summary, terminal_summary

Style = Literal["terminal", "markdown", "html", "junit"]


def gate(
    directories: Sequence[Path],
    baseline: Sequence[Path] = (),
    profile: str | None = None,
    output: Path | None = None,
    known_failures: Sequence[Path] = (),
    only_regressions: bool = False,
) -> int:
    if only_regressions and not baseline:
        raise UsageError("--only-regressions needs a --baseline to compare to")
    if output is not None and (output / RESULTS).exists():
        raise UsageError(f"{output} holds a run's own report; name another folder for the merged views")
    if output is not None:
        supersede_views(Path(output))
    known, reports, earlier = load_known_failures(known_failures), _read_all(directories), read_reports(baseline)
    for report in reports if known_failures else ():
        excuse(report, known, _usual_cases, date.today())
    tell_devices_apart(reports, earlier)
    ruling = rule(
        reports,
        earlier,
        profile,
        accepts=partial(accepts, reports, known, date.today()),
        only_regressions=only_regressions,
    )
    _print(terminal_summary(reports, ruling))
    if output is not None:
        write_ruling(output, reports, ruling)
    return 0 if ruling.verdict.yes else 1


def show(directories: Sequence[Path], style: Style = "terminal") -> int:
    reports = _read_all(directories)
    tell_devices_apart(reports)
    ruling = rule(reports, some_shards=True)
    match style:
        case "terminal":
            text = terminal_summary(reports, ruling)
        case "markdown":
            text = markdown_summary(reports, ruling)
        case "html":
            text = html_page(reports, ruling, Path.cwd())
        case "junit":
            text = junit_xml(reports, ruling)
        case _:
            raise UsageError(f"unknown format {style!r}; choose from terminal, markdown, html, junit")
    _print(text)
    return 0


def draft(directories: Sequence[Path], baseline: Sequence[Path] = ()) -> int:
    reports = _read_all(directories)
    _print(draft_entries([*causes_in(reports), *as_causes(losses(read_reports(baseline), reports))]))
    return 0


def _usual_cases(backend: str) -> list[str]:
    from vllm_conformance.planning.plan import nameable

    return nameable(backend, usual_only=True)


def _print(text: str) -> None:
    # TOML, XML and the page are UTF-8 whatever the runner's locale.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    sys.stdout.write(text)


def _read_all(directories: Sequence[Path]) -> list[Report]:
    if not directories:
        raise UsageError("name at least one report folder")
    return read_reports(directories)
