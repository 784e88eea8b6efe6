"""The end of a run in the terminal: failures, known failures, the matrix and the verdict."""

from __future__ import annotations

from collections import defaultdict

import pytest

from vllm_conformance.gate.verdict import (
    NOTHING_PROVED,
    build_mismatches,
    caveats,
    defects,
    judge_run,
    proves_something,
)
from vllm_conformance.results.reader import Report
from vllm_conformance.results.records import Record, standing
from vllm_conformance.results.text import counted, printable, some_of
from vllm_conformance.views.matrix import terminal_matrix


def write(terminal: pytest.TerminalReporter, report: Report) -> None:
    alike: dict[tuple[str, str], list[Record]] = defaultdict(list)
    known: dict[str, list[str]] = defaultdict(list)
    for case in report.cases:
        if standing(case) == "unexpected":
            alike[case["message"], case["problem"]].append(case)
        elif case["known"]:
            known[case["reason"]].append(case["id"])
    for cases in alike.values():
        _write_failure(terminal, report, cases)
    if known:
        terminal.section("known failures", yellow=True)
    for reason, ids in known.items():
        terminal.line(printable(f"{counted(len(ids), 'case')}: {reason}"))
        terminal.line(f"    {some_of(ids)}")

    terminal.section("conformance")
    terminal.line(terminal_matrix([report]))
    holds = judge_run(report).holds
    scope = printable("".join(f", and it {caveat}" for caveat in caveats([report])))
    lines = [*defects(report), *build_mismatches([report]), *report.problems]
    for line in lines if proves_something(report.cases) else [*lines, NOTHING_PROVED]:
        terminal.line(printable(line), red=True)
    terminal.line(
        f"The run {'holds' if holds else 'does not hold'}{scope}. Report: {report.directory}",
        green=holds,
        red=not holds,
    )


def _write_failure(terminal: pytest.TerminalReporter, report: Report, cases: list[Record]) -> None:
    first = cases[0]
    others = f" and {counted(len(cases) - 1, 'more case')}" if len(cases) > 1 else ""
    terminal.section(f"{first['status']}: {first['id']}{others}", sep="_", red=True)
    for line in f"{first['message']}\n{first['problem']}".strip().splitlines():
        terminal.line(printable(line))
    if first["log"] and (report.directory / first["log"]).exists():
        terminal.line(f"Log: {report.directory / first['log']}")
    terminal.line(f"Reproduce: {first['reproduce']}")
