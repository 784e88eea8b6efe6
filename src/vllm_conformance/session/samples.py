"""Sizes the samples of the sampler's checks. It sees only logits and settings, so one model can measure it for many."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from vllm_conformance.core import evidence
from vllm_conformance.lab.handle import Engine
from vllm_conformance.models.catalogue import is_built_in
from vllm_conformance.planning.plan import Case

Size = TypeVar("Size")
# For each requirement and sampler, the case that passed with a full sample.
Passes = dict[Hashable, str]


@dataclass
class SampleSize:
    """Only a pass shortens later samples, so what the full sample shows of a sampler fails on every model."""

    _case: Case
    _engine: Engine
    _passes: Passes
    _has_known_failure: Callable[[], bool]
    _is_only_model: bool = False

    @cached_property
    def is_full(self) -> bool:
        earlier = is_built_in(self._case.model) and not self._has_known_failure() and self._passes.get(self._subject)
        if earlier:
            evidence.note(f"a small sample, as this sampler passed the full one in {earlier}")
        return not earlier

    def size(self, full: Size, *, again: Size) -> Size:
        return full if self.is_full else again

    def small_one_too(self) -> SampleSize | None:
        """A failure may have shown in the small sample alone. It must show again when it is repeated, or is known."""
        if not (is_built_in(self._case.model) and self.is_full and (self._is_only_model or self._has_known_failure())):
            return None
        small = replace(self)
        small.is_full = False
        return small

    def passed(self) -> None:
        if is_built_in(self._case.model):
            self._passes.setdefault(self._subject, str(self._case.id))

    @cached_property
    def _subject(self) -> Hashable:
        """vLLM picks a runner for each model, and each runner has a sampler of its own."""
        case, facts = self._case, self._engine.facts
        code = (tuple(rank.runner for rank in facts.ranks), facts.model_implementation, facts.async_scheduling)
        sizes = (self._engine.checkpoint.vocabulary, facts.max_sequences)
        return case.backend.name, case.mode.name, case.dtype, case.requirement.id, code, sizes
