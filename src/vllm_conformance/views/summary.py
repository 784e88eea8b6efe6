"""The matrix and the verdicts with their reasons, as text: for a terminal, and as Markdown."""

from __future__ import annotations

from collections.abc import Sequence

from vllm_conformance.results.reader import Report
from vllm_conformance.results.ruling import Ruling
from vllm_conformance.results.text import markdown_text, printable
from vllm_conformance.views.matrix import markdown_matrix, markdown_table, terminal_matrix
from vllm_conformance.views.tables import tables

# GitHub drops a job summary above 1 MiB.
_MOST_MARKDOWN_LINES = 50


def terminal_summary(reports: Sequence[Report], ruling: Ruling) -> str:
    blocks = [terminal_matrix(reports)]
    for section in ruling.sections:
        blocks.append("\n  ".join([f"{section.title}:", *section.lines]))
    blocks.append("\n".join(f"{each.headline} ({each.detail})" for each in ruling.answers))
    return printable("\n\n".join(blocks)) + "\n"


def markdown_summary(reports: Sequence[Report], ruling: Ruling) -> str:
    answers = "\n".join(f"- **{each.headline}** ({markdown_text(each.detail)})" for each in ruling.answers)
    blocks = ["## vLLM conformance", answers, markdown_matrix(reports)]
    for table in tables(reports):
        blocks += [f"### {markdown_text(table.title)}", markdown_table(table.rows), table.legend]
    for section in ruling.sections:
        items = [f"- {markdown_text(line)}" for line in section.lines[:_MOST_MARKDOWN_LINES]]
        if len(section.lines) > len(items):
            items.append("- and more, listed in report.html")
        blocks += [f"### {section.title}", "\n".join(items)]
    return "\n\n".join(blocks) + "\n"
