"""The model by mode matrix of each backend, for a terminal and as Markdown."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from vllm_conformance.results.reader import Report
from vllm_conformance.results.records import STANDINGS, Record, Standing, standing
from vllm_conformance.results.text import markdown_text, printable

_LEGEND = (
    "Each entry is the worst standing, then passed/applicable cases over all dtypes. "
    "A known fault of vLLM (upstream) counts against none."
)
_WORDS = {"unexpected": "FAIL", "missing": "MISSING", "known": "known", "pass": "pass", "upstream": "pass"}
_MARKS = {"unexpected": "❌", "missing": "❓", "known": "⚠️", "pass": "✅", "upstream": "✅", "unsupported": "⚪"}


@dataclass
class Matrix:
    backend: str
    environment: Record | None
    tallies: dict[tuple[str, str], Counter[Standing]] = field(default_factory=dict)

    @property
    def models(self) -> list[str]:
        return sorted({model for model, _ in self.tallies})

    @property
    def modes(self) -> list[str]:
        return sorted({mode for _, mode in self.tallies}, key=lambda mode: (mode != "eager", mode))

    @property
    def total(self) -> Counter[Standing]:
        total: Counter[Standing] = Counter()
        for tally in self.tallies.values():
            total.update(tally)
        return total

    @property
    def subject(self) -> str:
        if self.environment is None:
            return ""
        version = self.environment["build"].get("vllm")
        parts = (version and f"vLLM {version}", self.environment.get("device"))
        subject, stand_in = " on ".join(str(part) for part in parts if part), self.environment.get("rehearsal")
        return f"{subject}, a rehearsal with {stand_in}" if stand_in else subject


def matrices(reports: Sequence[Report]) -> list[Matrix]:
    every = (each for report in reports for each in report.environments)
    # One rehearsed shard makes the whole matrix a rehearsal.
    environments = {each.get("backend"): each for each in sorted(every, key=lambda each: bool(each.get("rehearsal")))}
    found: dict[str, Matrix] = {}
    for case_id, how in standings(reports):
        backend, model, mode, _ = case_id.split("/", 3)
        if backend not in found:
            found[backend] = Matrix(backend, environments.get(backend))
        tallies = found[backend].tallies
        if (model, mode) not in tallies:
            tallies[model, mode] = Counter()
        tallies[model, mode][how] += 1
    return [found[backend] for backend in sorted(found)]


def terminal_matrix(reports: Sequence[Report]) -> str:
    blocks = []
    for matrix in matrices(reports):
        rows = _rows(matrix, marked=False)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  " + "   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        blocks.append("\n".join([_title(matrix), *table, f"  {_totals(matrix)}"]))
    return printable("\n\n".join([*blocks, _LEGEND])) if blocks else "No cases."


def markdown_matrix(reports: Sequence[Report]) -> str:
    blocks = []
    for matrix in matrices(reports):
        blocks += [f"### {markdown_text(_title(matrix))}", markdown_table(_rows(matrix, marked=True)), _totals(matrix)]
    return "\n\n".join([*blocks, _LEGEND]) if blocks else "No cases."


def markdown_table(texts: Sequence[Sequence[str]]) -> str:
    header, *rows = ([markdown_text(text) for text in row] for row in texts)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def standings(reports: Sequence[Report]) -> Iterator[tuple[str, Standing]]:
    for report in reports:
        for case in report.cases:
            yield case["id"], standing(case)
        for case_id in report.missing:
            yield case_id, "missing"


def _rows(matrix: Matrix, marked: bool) -> list[list[str]]:
    modes = matrix.modes
    rows = [["model", *modes]]
    for model in matrix.models:
        rows.append([model, *(entry_of(matrix.tallies.get((model, mode)), marked) for mode in modes)])
    return rows


def entry_of(tally: Counter[Standing] | None, marked: bool) -> str:
    if not tally:
        return "-"
    worst = next(how for how in STANDINGS if tally[how])
    applicable = tally.total() - tally["unsupported"]
    text = f"{_WORDS[worst]} {tally['pass']}/{applicable}" if applicable else "unsupported"
    return f"{_MARKS[worst]} {text}" if marked else text


def _title(matrix: Matrix) -> str:
    return f"{matrix.backend}: {matrix.subject}" if matrix.subject else matrix.backend


def _totals(matrix: Matrix) -> str:
    total = matrix.total
    order: tuple[Standing, ...] = ("pass", "known", "upstream", "unsupported", "unexpected", "missing")
    return ", ".join(f"{total[how]:,} {how}" for how in order if total[how])
