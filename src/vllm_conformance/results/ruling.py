"""A verdict as data: what the gate decides and the views show."""

from __future__ import annotations

from dataclasses import dataclass

from vllm_conformance.results.records import Record


@dataclass(frozen=True)
class Section:
    title: str
    lines: list[str]
    fails: bool
    # Left out at the end of a run, where it would push the rest off the screen.
    is_detail: bool = False


@dataclass(frozen=True)
class Answer:
    yes: bool
    headline: str
    detail: str

    def __str__(self) -> str:
        return f"{self.headline}: {self.detail}."


@dataclass(frozen=True)
class Owner:
    # "vLLM's", "the backend's", "the configuration's", "the suite's" or "not known".
    name: str
    evidence: str


@dataclass(frozen=True)
class Cause:
    # One line, fit for a tracker.
    words: str
    owner: Owner
    # The cheapest of those that show it best comes first.
    cases: list[Record]

    def __str__(self) -> str:
        return f"{self.words} [{self.owner.name}]"


@dataclass(frozen=True)
class Ruling:
    verdict: Answer
    # Those that no entry and no baseline excuses.
    causes: list[Cause]
    sections: list[Section]

    @property
    def objections(self) -> list[str]:
        lines = [f"{each.title}: {line}" for each in self.sections if each.fails for line in each.lines]
        return [*map(str, self.causes), *lines]
