"""Runs Transformers with the engine's own values put in at each point that both have, and notes what it would have had.

So each module is judged on the engine's own input, and an error that it inherits is no error of its own.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from vllm_conformance.core.traffic import Floats
from vllm_conformance.models.child.weights import WRITES_RESIDUAL
from vllm_conformance.reference.child.captured import LOGITS, QKV, Captured, Point, Rows, local_name

# Values that are further apart than this may be the same ones in another order, so they are not put in.
OTHER_LAYOUT = 0.1


@dataclass(frozen=True)
class Checked:
    rows: Rows
    # Every implementation has these values in this order, as it has the residual stream.
    is_firm: bool
    is_forced: bool


class Forcing:
    def __init__(self, captured: Captured, sequence: int, length: int) -> None:
        self._captured, self._sequence, self._length = captured, sequence, length
        # In the order of the forward pass.
        self.checked: dict[Point, Checked] = {}
        self._expected: dict[Point, Floats] = {}

    @contextlib.contextmanager
    def during(self, model: Any, language: Any) -> Iterator[dict[Point, Floats]]:
        self._expected, self._width = {}, model.config.get_text_config().hidden_size
        self._modules = {local_name(name): module for name, module in language.named_modules()}
        source: Any = sys.modules[type(language).__module__]
        with contextlib.ExitStack() as hooks:
            for name, module in self._modules.items():
                if isinstance(module, torch.nn.Linear) or type(module).__name__.endswith(
                    ("Norm", "NormGated", "Conv1D")
                ):
                    hooks.enter_context(module.register_forward_pre_hook(partial(self._before, name)))
                    hooks.enter_context(module.register_forward_hook(partial(self._after, name)))
            hooks.enter_context(model.register_forward_hook(self._at_logits))
            if attend := getattr(source, "eager_attention_forward", None):
                source.eager_attention_forward = partial(self._attend, attend)
                hooks.callback(setattr, source, "eager_attention_forward", attend)
            yield self._expected

    def _is_firm(self, name: str, tensor: Any) -> bool:
        is_norm = type(self._modules[name]).__name__.endswith("Norm")
        of_stream = tensor.shape[-1] == self._width and not any(part in name for part in ("attn.", "mamba."))
        return bool(WRITES_RESIDUAL.search(f".{name}")) or (is_norm and of_stream)

    def _before(self, name: str, module: Any, args: Any) -> Any:
        if not args:
            return None
        rows = self._captured.rows(self._sequence, ("in", name))
        return (self._put(("in", name), args[0], rows, self._is_firm(name, args[0])), *args[1:])

    def _after(self, name: str, module: Any, args: Any, output: Any) -> Any:
        if not torch.is_tensor(output):  # A router may be a linear layer that gives scores and logits.
            return None
        rows = self._captured.rows(self._sequence, ("out", name)) or self._part_of_fused(name)
        return self._put(("out", name), output, rows, self._is_firm(name, output))

    def _part_of_fused(self, name: str) -> Rows | None:
        parent, _, own = name.rpartition(".")
        for fused, parts in self._captured.fusions.items():
            rows = self._captured.rows(self._sequence, ("out", f"{parent}.{fused}")) if own in parts else None
            widths = [getattr(self._modules.get(f"{parent}.{part}"), "out_features", 0) for part in parts]
            if rows and sum(widths) == rows.values.shape[1]:
                return replace(rows, values=rows.values.split(widths, 1)[parts.index(own)])
        return None

    def _attend(self, attend: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        layer = next((name.partition(".")[0] for name, each in self._modules.items() if each is module), "")
        forced = (
            self._put(
                (side, layer), tensor, self._captured.rows(self._sequence, (side, layer)), False, heads_first=True
            )
            for side, tensor in zip(QKV, args, strict=False)
        )
        return attend(module, *forced, *args[3:], **kwargs)

    def _at_logits(self, model: Any, args: Any, output: Any) -> None:
        rows, logits = self._captured.rows(self._sequence, LOGITS), getattr(output, "logits", None)
        if rows and logits is not None:
            self._put(LOGITS, logits, replace(rows, values=rows.values[:, : logits.shape[-1]]), True)

    def _put(self, point: Point, tensor: Any, rows: Rows | None, is_firm: bool, heads_first: bool = False) -> Any:
        heads_first = heads_first or (tensor.ndim == 4 and tensor.shape[1] < self._length <= tensor.shape[2])
        by_token = tensor.transpose(1, 2) if heads_first else tensor
        count = len(by_token) if by_token.ndim == 2 else by_token.shape[1]
        if (
            not rows
            or point in self._expected
            or count < self._length
            or by_token.numel() != count * rows.values.shape[1]
        ):
            return tensor
        flat = by_token.reshape(count, -1).clone()
        own = flat[rows.positions].float()
        self._expected[point] = own.numpy()
        alike = bool((rows.values - own).norm() < OTHER_LAYOUT * own.norm())
        forced = (is_firm or alike) and bool(rows.values.isfinite().all())
        if not self.checked.setdefault(point, Checked(rows, is_firm, forced)).is_forced:
            return tensor
        flat[rows.positions] = rows.values.to(flat.dtype)
        result = flat.view(by_token.shape)
        return result.transpose(1, 2) if heads_first else result
