"""A case as grouping sees it, and a group of them."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property

from vllm_conformance.core.cases import CaseId
from vllm_conformance.core.meetings import FEATURES, FIELDS
from vllm_conformance.results.records import Record, standing

# Names that one fault is likely to share.
FAMILY_OF = {
    **dict.fromkeys(("one-lora", "lora-on-head"), "lora"),
    **dict.fromkeys(("ngram", "draft", "eagle", "eagle3", "mtp"), "speculation"),
    **dict.fromkeys(("tp2", "tp4"), "tensor parallelism"),
    **dict.fromkeys(("xgrammar", "guidance"), "constraints"),
    **dict.fromkeys(("hand-over", "offloading"), "connector"),
    **dict.fromkeys(("few-blocks", "reused-blocks", "scarce-cache"), "a full cache"),
    **dict.fromkeys(("repetition-penalty", "presence-penalty", "frequency-penalty"), "penalties"),
}


@dataclass(frozen=True, eq=False)
class Seen:
    case: Record
    id: CaseId
    is_red: bool

    @classmethod
    def of(cls, case: Record) -> Seen:
        return cls(case, CaseId.parse(case["id"]), standing(case) == "unexpected")

    @property
    def engine(self) -> tuple[str, ...]:
        return tuple(self.case.get("engine") or (self.id.cell, "plain"))

    @property
    def features(self) -> set[str]:
        """Of a combination that was taken apart, only those that the failure needs."""
        trigger = self.case.get("trigger")
        names = self.case.get("features") or () if trigger is None else {*trigger} & {*FEATURES}
        of_family = ["constraints"] if self.id.family == "structured" else []
        return {FAMILY_OF.get(name, name) for name in (*names, *of_family)}

    @cached_property
    def fields(self) -> set[str]:
        """The sampling settings that all of its wrong requests had."""
        kinds = [self.case["trigger"]] if self.case.get("trigger") else self.case.get("wrong_requests") or [()]
        own = ({FAMILY_OF.get(name, name) for name in each if name in FIELDS} for each in kinds)
        return set.intersection(*own) - {"aborts", "prompt-logprobs"}

    @cached_property
    def excess(self) -> float:
        """The largest of its errors over their limits; 0 if none was measured."""
        measured = (self.case.get("measurements") or {}).items()
        ratios = [math.inf if value is None else value for name, value in measured if name.endswith("error / limit")]
        return float(max(ratios, default=(self.case.get("error") or 0) / (self.case.get("limit") or math.inf)))


@dataclass(eq=False)
class Group:
    # The cases that show the cause itself, and those that fail in its wake.
    roots: list[Seen]
    followers: list[Seen] = field(default_factory=list)
    # The case that calls the wrong operator by itself.
    operator: Seen | None = None

    @cached_property
    def is_in_eager(self) -> bool:
        return any(root.id.mode == "eager" for root in self.roots)

    @property
    def members(self) -> list[Seen]:
        return [*self.roots, *self.followers]

    def cheapest_first(self) -> list[Seen]:
        def cost(each: Seen) -> tuple[bool, int, bool, bool, float]:
            is_subtle = 1 < each.excess < 2
            seconds = each.case.get("seconds") or 0
            return each.id.mode != "eager", len(each.features), is_subtle, each.id.model != "llama", seconds

        return [*sorted(self.roots, key=cost), *self.followers]
