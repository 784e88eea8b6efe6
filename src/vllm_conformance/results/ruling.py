"""A verdict as data: what the gate decides and the views show."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Verdict:
    holds: bool
    lines: list[str]
    """Why it does not hold; empty when it does."""


@dataclass(frozen=True)
class Section:
    title: str
    lines: list[str]
    fails: bool


@dataclass(frozen=True)
class Answer:
    yes: bool
    headline: str
    detail: str


@dataclass(frozen=True)
class Ruling:
    sections: list[Section]
    no_regression: Answer
    conformant: Answer

    @property
    def answers(self) -> tuple[Answer, Answer]:
        return self.no_regression, self.conformant

    @property
    def verdict(self) -> Verdict:
        lines = [f"{each.title}: {line}" for each in self.sections if each.fails for line in each.lines]
        return Verdict(self.no_regression.yes, lines)
