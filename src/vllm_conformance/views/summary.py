"""The verdict, its causes and the matrix, as text: for a terminal, and as Markdown."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence

from vllm_conformance.results.reader import Report
from vllm_conformance.results.records import FAILURES
from vllm_conformance.results.ruling import Cause, Ruling, Section
from vllm_conformance.results.text import counted, markdown_text, printable, some_of
from vllm_conformance.views.matrix import markdown_matrix, markdown_table, terminal_matrix
from vllm_conformance.views.tables import tables

# GitHub drops a job summary above 1 MiB.
_MOST_MARKDOWN_LINES = 50
MOST_CAUSES = 100


def terminal_summary(reports: Sequence[Report], ruling: Ruling, with_details: bool = True) -> str:
    blocks = [str(ruling.verdict)]
    for number, cause in enumerate(ruling.causes[:MOST_CAUSES], 1):
        blocks.append("\n   ".join([f"{number}. {cause.words}", *_facts(reports, cause), *_shown(reports, cause)]))
    blocks += filter(None, [_more_causes(ruling)])
    sections = [each for each in ruling.sections if with_details or not each.is_detail]
    texts = [(each.fails, "\n  ".join([f"{each.title}:", *each.lines])) for each in sections]
    blocks += [*(text for fails, text in texts if fails), terminal_matrix(reports)]
    return printable("\n\n".join([*blocks, *(text for fails, text in texts if not fails)])) + "\n"


def markdown_summary(reports: Sequence[Report], ruling: Ruling) -> str:
    blocks = ["## vLLM conformance", f"**{ruling.verdict.headline}:** {markdown_text(ruling.verdict.detail)}."]
    for number, cause in enumerate(ruling.causes[:MOST_CAUSES], 1):
        facts = (f"- {markdown_text(line)}" for line in _facts(reports, cause))
        blocks.append("\n    ".join([f"{number}. **{markdown_text(cause.words)}**", *facts]))
    blocks += filter(None, [_more_causes(ruling)])
    blocks += [*(_markdown_section(each) for each in ruling.sections if each.fails), markdown_matrix(reports)]
    for table in tables(reports):
        blocks += [f"### {markdown_text(table.title)}", markdown_table(table.rows), table.legend]
    return "\n\n".join([*blocks, *(_markdown_section(each) for each in ruling.sections if not each.fails)]) + "\n"


def _markdown_section(section: Section) -> str:
    items = [f"- {markdown_text(line)}" for line in section.lines[:_MOST_MARKDOWN_LINES]]
    if len(section.lines) > len(items):
        items.append("- and more, listed in report.html")
    return "\n".join([f"### {section.title}", "", *items])


def _more_causes(ruling: Ruling) -> str:
    return f"There are {len(ruling.causes) - MOST_CAUSES:,} more causes." if len(ruling.causes) > MOST_CAUSES else ""


def _facts(reports: Sequence[Report], cause: Cause) -> Iterator[str]:
    first = cause.cases[0]
    yield f"Whose: {cause.owner.name}. {cause.owner.evidence}"
    yield f"{counted(len(cause.cases), 'case')}: {some_of([case['id'] for case in cause.cases], 4)}"
    if first.get("reproduce"):
        yield f"Reproduce: {first['reproduce']}"


def _shown(reports: Sequence[Report], cause: Cause) -> Iterator[str]:
    """The first case in full, and where to go on from it."""
    first = cause.cases[0]
    report = next(each for each in reports if first["id"] in each.by_id)
    if first.get("log") and (report.directory / first["log"]).exists():
        yield f"Log: {report.directory / first['log']}"
    if first["status"] in FAILURES and not report.selection.get("endpoint"):
        yield f"Explain: {shlex.join(['vllm-conformance', 'explain', str(report.directory), first['id']])}"
    yield from (f"> {line}" for line in f"{first['message']}\n{first.get('problem') or ''}".strip().splitlines())
