"""Tells rounding from a router's near tie, where an honest engine may take another expert than the reference.

The rounded pass is held to the exact pass's experts, so that it measures rounding alone. A third pass takes the
other side of each near tie, and shows how far that moves each position.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# Scores nearly tie within this many times the rounding of their difference.
NEAR = 6.0
# An engine may keep its scores in 16 bits where Transformers does not.
LEAST_ROUNDING = 2.0**-9
Choose = Callable[[Any, Any, int], Any]


@dataclass
class _Choice:
    indices: Any
    # The chosen and the runner-up, best first.
    contenders: Any
    scores: Any
    tie_within: float = 0.0


class Routing:
    """Gives the mode of each of the three passes over the same tokens. `share` scales the rounding that it finds."""

    def __init__(self, share: float) -> None:
        self._share = share
        self._choices: list[_Choice] = []

    def exact(self) -> TorchFunctionMode:
        def record(scores: Any, indices: Any, count: int) -> Any:
            best = scores.float().topk(count + 1)
            self._choices.append(_Choice(indices, best.indices, best.values))
            return indices

        return _AtEachRouter(record)

    def rounded(self) -> TorchFunctionMode:
        choices = iter(self._choices)

        def follow(scores: Any, indices: Any, count: int) -> Any:
            choice = next(choices)
            slips = _rms(scores.float().gather(-1, choice.contenders) - choice.scores)
            choice.tie_within = NEAR * self._share * 2**0.5 * max(slips, LEAST_ROUNDING * _rms(choice.scores))
            return choice.indices

        return _AtEachRouter(follow)

    @property
    def nearly_ties(self) -> bool:
        return any(_near(choice).any() for choice in self._choices)

    def swapped(self) -> TorchFunctionMode:
        choices = iter(self._choices)

        def swap(scores: Any, indices: Any, count: int) -> Any:
            choice, best = next(choices), scores.float().topk(count + 1)
            last, runner_up = best.indices[..., -2:].split(1, dim=-1)
            # Where an earlier swap has already turned the choice, another would turn it back.
            as_before = (indices.sort().values == choice.indices.sort().values).all(-1, keepdim=True)
            return torch.where((indices == last) & as_before & _near(choice), runner_up, indices)

        return _AtEachRouter(swap)


def _near(choice: _Choice) -> Any:
    return choice.scores[..., -2:-1] - choice.scores[..., -1:] < choice.tie_within


def _rms(values: Any) -> float:
    return float(values.nan_to_num(0, 0, 0).square().mean().sqrt())


class _AtEachRouter(TorchFunctionMode):
    def __init__(self, choose: Choose) -> None:
        super().__init__()
        self._choose = choose

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function not in (torch.topk, torch.Tensor.topk) or result.indices.shape[-1] == args[0].shape[-1]:
            return result
        indices = self._choose(args[0], result.indices, result.indices.shape[-1])
        return type(result)((args[0].gather(-1, indices), indices))
