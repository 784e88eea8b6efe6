"""Runs one computation exactly, as the cell's dtype would, and across whatever rounding may tip."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from vllm_conformance.core.traffic import Floats
from vllm_conformance.reference.child.activations import InputRounding, RoundInputs
from vllm_conformance.reference.child.rounding import AccumulateInFp32
from vllm_conformance.reference.child.routing import AMONG_MORE, BETWEEN_TWO, Routing
from vllm_conformance.reference.child.sinks import Sinks
from vllm_conformance.reference.protocol import Score


@dataclass(frozen=True)
class Passes:
    exact: Any
    rounded: Any
    # How much of the rounded model's error the cell's dtype has.
    share: float
    has_routers: bool
    inputs: Mapping[object, InputRounding]
    kernels_round_inputs: bool = False
    # Seeded weights make no attention sinks.
    is_trained: bool = False

    def score(self, compute: Callable[[Any], Mapping[Any, Floats]]) -> dict[Any, Score]:
        """`compute` takes a model, and must ask it the same each time."""
        routing = Routing(self.share)

        def run(model: Any, modes: Iterable[Any], at_routers: Any) -> Mapping[Any, Floats]:
            with ExitStack() as stack:
                # The last mode is the first to see a call.
                for mode in modes:
                    stack.enter_context(mode)
                if self.has_routers:
                    stack.enter_context(at_routers)
                is_noisy = self.kernels_round_inputs and model is self.rounded
                if inputs := {place: each for place, each in self.inputs.items() if is_noisy or not each.by_kernel}:
                    stack.enter_context(RoundInputs(model, inputs))
                return compute(model)

        sinks = Sinks(self.exact if self.is_trained else torch.nn.Module())
        exact = run(self.exact, [sinks.watched()], routing.exact())
        rounded = run(self.rounded, [AccumulateInFp32()], routing.rounded())
        may_tip = routing.nearly_ties(BETWEEN_TWO) or sinks.were_seen
        swapped = run(self.exact, [sinks.damped()], routing.swapped(BETWEEN_TWO)) if may_tip else {}
        if routing.nearly_ties(AMONG_MORE):
            wider = run(self.exact, [], routing.swapped(AMONG_MORE))
            swapped = {key: _further(values, swapped[key], wider[key]) for key, values in exact.items()}
        return {
            key: Score(values, values + np.float32(self.share) * (rounded[key] - values), swapped.get(key))
            for key, values in exact.items()
        }


def _further(exact: Floats, one: Floats, other: Floats) -> Floats:
    """At each position, the one that lies further from the exact values."""
    distances = [np.linalg.norm(each - exact, axis=-1, keepdims=True) for each in (one, other)]
    return np.where(distances[1] > distances[0], other, one)
