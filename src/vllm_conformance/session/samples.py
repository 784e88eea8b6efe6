"""Sizes the samples of a sampler's checks. It sees only logits and settings, so one model can measure it for many."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TypeVar

from vllm_conformance.core import evidence
from vllm_conformance.core.errors import Outcome, Unproved
from vllm_conformance.lab.handle import Engine
from vllm_conformance.models.catalogue import is_built_in
from vllm_conformance.planning.plan import Case

Size = TypeVar("Size")


@dataclass(frozen=True)
class SampleSize:
    is_full: bool

    def size(self, full: Size, *, again: Size) -> Size:
        return full if self.is_full else again


FULL, SMALL = SampleSize(is_full=True), SampleSize(is_full=False)


@dataclass(frozen=True)
class SampledCase:
    case: Case
    engine: Engine
    check: Callable[[SampleSize], None]
    # Tells whether a failure is the known one. None where no known failure names the case.
    is_known: Callable[[Outcome], bool] | None

    @property
    def sampler(self) -> Hashable:
        """vLLM picks a runner for each model, and each runner has a sampler of its own."""
        case, facts = self.case, self.engine.facts
        code = (tuple(rank.runner for rank in facts.ranks), facts.model_implementation, facts.async_scheduling)
        sizes = (self.engine.checkpoint.vocabulary, facts.max_sequences)
        return case.backend.name, case.mode.name, case.dtype, case.requirement.id, code, sizes


class Samples:
    """A small sample stands only where it repeats a full one's outcome, so what that shows fails on every model."""

    def __init__(self, is_only_model: bool) -> None:
        self._is_only_model = is_only_model
        # For each sampler, the first case whose full sample passed, and the first whose full sample failed as known.
        self._passed: dict[Hashable, str] = {}
        self._failed: dict[Hashable, str] = {}

    def take(self, sampled: SampledCase) -> None:
        if not is_built_in(sampled.case.model):
            sampled.check(FULL)
        elif sampled.is_known:
            self._raise_known_failure(sampled, sampled.is_known)
            self._take_full(sampled)
        elif (earlier := self._passed.get(sampled.sampler)) and _small_one_passes(sampled):
            evidence.note(f"a small sample, as this sampler passed the full one in {earlier}")
        else:
            self._take_full(sampled)

    def _raise_known_failure(self, sampled: SampledCase, is_known: Callable[[Outcome], bool]) -> None:
        """Whatever else the small sample shows is left to the full one."""
        if earlier := self._failed.get(sampled.sampler):
            try:
                sampled.check(SMALL)
            except Outcome as failure:
                if is_known(failure):
                    evidence.note(f"a small sample, as this sampler failed the full one as known in {earlier}")
                    raise

    def _take_full(self, sampled: SampledCase) -> None:
        sampler = sampled.sampler
        try:
            sampled.check(FULL)
        except Outcome as failure:
            if sampled.is_known and sampled.is_known(failure):
                self._failed.setdefault(sampler, str(sampled.case.id))
            raise
        # The run may be repeating a failure that showed in the small sample alone.
        if self._is_only_model or sampled.is_known:
            _small_one_passes(sampled)
        self._passed.setdefault(sampler, str(sampled.case.id))


def _small_one_passes(sampled: SampledCase) -> bool:
    """False if it was too small to reach what the check is about. A failure is raised."""
    try:
        sampled.check(SMALL)
    except Unproved:
        return False
    return True
