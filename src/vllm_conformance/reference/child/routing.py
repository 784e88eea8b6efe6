"""Tells rounding from a router's near tie, where an honest engine may take another expert than the reference.

The rounded pass is held to the exact pass's experts, so that it measures rounding alone. Further passes take
the other sides of each near tie, and show how far that moves each position.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# Scores nearly tie within this many times the rounding of their difference.
NEAR = 6.0
# An engine may keep its scores in 16 bits where Transformers does not.
LEAST_ROUNDING = 2.0**-9
Choose = Callable[[Any, Any, int], Any]
# Who leaves and who enters, by rank: -1 is the last of the chosen, and 0 the runner-up.
Swaps = tuple[tuple[int, int], ...]
BETWEEN_TWO: Swaps = ((-1, 0),)
# Among hundreds of experts three often tie, and one of them can weigh far more than another.
AMONG_MORE: Swaps = ((-2, 0), (-1, 1))


@dataclass
class _Choice:
    indices: Any
    # The chosen and up to two runners-up, best first.
    contenders: Any
    scores: Any
    tie_within: float = 0.0

    def near_ties(self, swaps: Swaps) -> Iterator[tuple[int, int, Any]]:
        """The two places among the contenders, and the tokens at which they nearly tie."""
        count = self.indices.shape[-1]
        for leaves, enters in ((count + leaves, count + enters) for leaves, enters in swaps):
            if leaves >= 0 and enters < self.scores.shape[-1]:
                yield leaves, enters, self.scores[..., [leaves]] - self.scores[..., [enters]] < self.tie_within


class Routing:
    """Gives the mode of each pass over the same tokens. `share` scales the rounding that it finds."""

    def __init__(self, share: float) -> None:
        self._share = share
        self._choices: list[_Choice] = []

    def exact(self) -> TorchFunctionMode:
        def record(scores: Any, indices: Any, count: int) -> Any:
            best = _contenders(scores, count)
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

    def nearly_ties(self, swaps: Swaps) -> bool:
        return any(near.any() for choice in self._choices for _, _, near in choice.near_ties(swaps))

    def swapped(self, swaps: Swaps) -> TorchFunctionMode:
        choices = iter(self._choices)

        def swap(scores: Any, indices: Any, count: int) -> Any:
            choice, best = next(choices), _contenders(scores, count).indices
            # Where an earlier swap has already turned the choice, another would turn it back.
            as_before = (indices.sort().values == choice.indices.sort().values).all(-1, keepdim=True)
            for leaves, enters, near in choice.near_ties(swaps):
                indices = torch.where((indices == best[..., [leaves]]) & as_before & near, best[..., [enters]], indices)
            return indices

        return _AtEachRouter(swap)


def _contenders(scores: Any, count: int) -> Any:
    return scores.float().topk(min(count + 2, scores.shape[-1]))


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
