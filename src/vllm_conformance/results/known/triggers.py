"""What sets a known failure off, so that `combination` and exploration can go on past it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from vllm_conformance.core.errors import Outcome
from vllm_conformance.core.meetings import FEATURES
from vllm_conformance.results.known.entry import KnownFailure


@dataclass(frozen=True)
class Triggers:
    # The entries with a trigger that are in force in one case's cell, and all the entries that name that very case.
    entries: tuple[KnownFailure, ...] = ()
    own: tuple[KnownFailure, ...] = ()

    def among(self, features: Collection[str]) -> list[frozenset[str]]:
        """Those that an engine with these features could set off. The smallest come first."""
        every = {trigger for entry in self.entries for trigger in entry.triggers}
        possible = (trigger for trigger in every if trigger.intersection(FEATURES) <= set(features))
        return sorted(possible, key=lambda each: (len(each.intersection(FEATURES)), len(each), sorted(each)))

    def is_shown_here(self, trigger: frozenset[str]) -> bool:
        """Any other is shown by the cases that its entry names."""
        return any(trigger in entry.triggers for entry in self.own)

    def ends_the_engine(self, trigger: frozenset[str]) -> bool:
        return all("fail" not in entry.statuses for entry in self.entries if trigger in entry.triggers)

    def covers(self, failure: Outcome) -> bool:
        return any(entry.fits(failure.record) for entry in self.own)

    def knows_culprits_of(self, failure: Outcome) -> bool:
        return any(entry.culprits and entry.fits(failure.record) for entry in self.own)

    def explain(self, failure: Outcome, present: Collection[str]) -> KnownFailure | None:
        set_off = (entry for entry in self.entries if any(each <= set(present) for each in entry.triggers))
        return next((entry for entry in set_off if failure.status in entry.statuses), None)
