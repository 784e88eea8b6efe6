"""The end of a run in the terminal: failures, known failures, the matrix and the verdict."""

from __future__ import annotations

import shlex

import pytest

from vllm_conformance.gate import served
from vllm_conformance.gate.proof import UNDECLARED, never_together, undeclared
from vllm_conformance.gate.verdict import (
    FIXED_UPSTREAM,
    by_cause,
    caveats,
    fixed_upstream,
    flaws,
    judge_run,
    omissions,
    stale_entries,
)
from vllm_conformance.results.reader import Report
from vllm_conformance.results.records import FAILURES, Record, standing
from vllm_conformance.results.text import counted, printable, some_of
from vllm_conformance.views.matrix import terminal_matrix


def write(terminal: pytest.TerminalReporter, report: Report) -> None:
    known: dict[str, list[str]] = {}
    for cause, cases in by_cause(report.cases).items():
        if standing(cases[0]) == "unexpected":
            _write_failure(terminal, report, cases)
        else:
            known[cause.removeprefix("known: ")] = [case["id"] for case in cases]
    if known:
        terminal.section("known failures", yellow=True)
    for reason, ids in known.items():
        terminal.line(printable(f"{counted(len(ids), 'case')}: {reason}"))
        terminal.line(f"    {some_of(ids)}")

    if fixed := fixed_upstream([report]):
        terminal.section(FIXED_UPSTREAM.lower(), green=True)
        terminal.line(printable("\n".join(fixed)))

    if refused := undeclared([report]):
        terminal.section(UNDECLARED.lower(), yellow=True)
        terminal.line(printable("\n".join(refused)))

    terminal.section("conformance")
    terminal.line(terminal_matrix([report]))
    for line in (*served.implementations([report]), *served.libraries([report])):
        terminal.line(printable(line))
    for line in (*omissions([report]), *never_together([report])):
        terminal.line(printable(line), yellow=True)
    holds = judge_run(report).holds
    scope = printable("".join(f", and it {caveat}" for caveat in caveats([report])))
    for line in (*flaws(report), *report.problems, *stale_entries([report])):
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
    if len(cases) > 1:
        terminal.line(printable(f"Alike: {some_of([case['id'] for case in cases[1:]])}"))
    if first.get("log") and (report.directory / first["log"]).exists():
        terminal.line(f"Log: {report.directory / first['log']}")
    terminal.line(f"Reproduce: {first['reproduce']}")
    if first["status"] in FAILURES and not report.selection.get("endpoint"):
        terminal.line(f"Explain: {shlex.join(['vllm-conformance', 'explain', str(report.directory), first['id']])}")
