"""The matrix, the findings and the verdicts as text: for a terminal, and as Markdown."""

from __future__ import annotations

from collections.abc import Sequence

from vllm_conformance.report.gate import Ruling
from vllm_conformance.report.matrix import markdown_matrix, terminal_matrix
from vllm_conformance.report.reader import Report
from vllm_conformance.report.text import markdown_text, printable

# GitHub drops a job summary above 1 MiB.
_MOST_MARKDOWN_LINES = 50


def terminal_summary(reports: Sequence[Report], ruling: Ruling) -> str:
    blocks = [terminal_matrix(reports)]
    for finding in ruling.findings:
        blocks.append("\n  ".join([f"{finding.title}:", *finding.lines]))
    blocks.append("\n".join(f"{each.headline} ({each.detail})" for each in ruling.answers))
    return printable("\n\n".join(blocks)) + "\n"


def markdown_summary(reports: Sequence[Report], ruling: Ruling) -> str:
    answers = "\n".join(f"- **{each.headline}** ({markdown_text(each.detail)})" for each in ruling.answers)
    blocks = ["## vLLM conformance", answers, markdown_matrix(reports)]
    for finding in ruling.findings:
        items = [f"- {markdown_text(line)}" for line in finding.lines[:_MOST_MARKDOWN_LINES]]
        if len(finding.lines) > len(items):
            items.append("- and more, listed in report.html")
        blocks += [f"### {finding.title}", "\n".join(items)]
    return "\n\n".join(blocks) + "\n"
