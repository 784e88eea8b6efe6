"""Finds tokens of a trained model that may or may not become attention sinks, as rounding decides.

A model's first token gets activations that dwarf all others. A later token sometimes does too, by a runaway that
the slightest change can start or stop. A further pass damps such a token, and so shows how near that edge it is.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

# Times the largest activation of a usual token in the same layer.
MASSIVE = 10.0
# Of what each layer adds to such a token. That stops a runaway at its edge, and leaves a sure sink a sink.
KEPT = 0.9


class Sinks:
    def __init__(self, model: Any) -> None:
        lists = (each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
        self._layers: Any = max(lists, key=len, default=())
        # For each run through the layers, the later tokens that became massive in any of them.
        self._masks: list[Any] = []

    @property
    def were_seen(self) -> bool:
        return any(mask.any() for mask in self._masks)

    def watched(self) -> contextlib.AbstractContextManager[None]:
        def watch(is_first: bool, before: Any, after: Any) -> None:
            peaks = after.abs().amax(-1)
            massive = peaks > MASSIVE * peaks.median()
            massive[:, 0] = False
            self._masks.append(massive if is_first else self._masks.pop() | massive)

        return self._at_each_layer(watch)

    def damped(self) -> contextlib.AbstractContextManager[None]:
        runs: list[Any] = []

        def damp(is_first: bool, before: Any, after: Any) -> None:
            runs.extend([self._masks[len(runs)]] if is_first else [])
            after[runs[-1]] = torch.lerp(before[runs[-1]], after[runs[-1]], KEPT)

        return self._at_each_layer(damp)

    @contextlib.contextmanager
    def _at_each_layer(self, act: Callable[[bool, Any, Any], None]) -> Iterator[None]:
        shapes: list[Any] = []

        def hook(layer: Any, args: Any, output: Any) -> None:
            states, is_first = output[0] if isinstance(output, tuple) else output, layer is self._layers[0]
            if is_first:
                shapes.append(states.shape if args and states.ndim == 3 and args[0].shape == states.shape else None)
            # Only layers that pass one stream of tokens on can be watched so.
            if args and shapes and shapes[-1] == states.shape == args[0].shape:
                act(is_first, args[0], states)

        with contextlib.ExitStack() as hooks:
            for layer in self._layers:
                hooks.enter_context(layer.register_forward_hook(hook))
            yield
