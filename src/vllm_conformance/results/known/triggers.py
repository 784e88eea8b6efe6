"""What sets a known failure off, so that `combination` and exploration can go on past it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from vllm_conformance.core.errors import Outcome
from vllm_conformance.core.meetings import FEATURES
from vllm_conformance.results.known.entry import KnownFailure


@dataclass(frozen=True)
class Triggers:
    """The entries with a trigger that are in force in one case's cell."""

    case_id: str
    entries: tuple[KnownFailure, ...] = ()
    # The entries of this very case that name their culprits, and so need no trigger.
    by_culprits: tuple[KnownFailure, ...] = ()

    @property
    def all(self) -> list[frozenset[str]]:
        return [trigger for entry in self.entries for trigger in entry.triggers]

    def shown_here(self, features: Collection[str]) -> list[frozenset[str]]:
        """Those of entries that name this very case. Any other is shown by the cases that its entry names."""
        own = (entry for entry in self.entries if entry.covers(self.case_id))
        return [each for entry in own for each in entry.triggers if each.intersection(FEATURES) <= set(features)]

    def knows_culprits_of(self, failure: Outcome) -> bool:
        return any(entry.fits(failure.status, str(failure), None, failure.culprits) for entry in self.by_culprits)

    def explain(self, failure: Outcome, present: Collection[str]) -> KnownFailure | None:
        set_off = (entry for entry in self.entries if any(each <= set(present) for each in entry.triggers))
        return next((entry for entry in set_off if entry.status == failure.status), None)
