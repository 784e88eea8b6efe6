"""Records what each module of an uncompiled model gets and gives, in the order of the calls."""

from __future__ import annotations

import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from vllm_conformance.engine.child.taps import Around, Taps
from vllm_conformance.internals import ranks

LAYER = re.compile(r".*?\.\d+(?=\.|$)")


def _copies(values: Any) -> list[Any]:
    """At once, as many operators work in place."""
    floats = (each for each in tree_leaves(values) if torch.is_tensor(each) and each.is_floating_point())
    return [each.detach().to("cpu", copy=True) for each in floats]


class Capture:
    def __init__(self, model: Any) -> None:
        self._model, self._language = model, set(ranks.language_model(model).modules())
        self._names: dict[Any, list[str]] = defaultdict(list)
        for name, module in model.named_modules(remove_duplicate=False):
            self._names[module].append(name)
        self._steps: list[dict[str, Any]] = []
        # In the order in which they returned.
        self._calls: list[dict[str, Any]] = []
        self._open: list[dict[str, Any]] = []
        self._taps = Taps()
        for module in self._names:
            self._taps.add(module, partial(self._record, module))

    def _record(self, module: Any, forward: Around, /, *args: Any, **kwargs: Any) -> Any:
        self._enter(module, args, kwargs)
        output = forward(*args, **kwargs)
        self._calls.append(self._open.pop() | {"outputs": _copies(output)})
        return output

    def _enter(self, module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if module is self._model:
            given = ranks.step_inputs(kwargs)
            self._steps.append(
                {name: None if each is None else each.to("cpu", copy=True) for name, each in given.items()}
            )
        parent = self._open[-1]["name"] if self._open else ""
        # Layers share some modules, such as the rotary embedding.
        layer = LAYER.match(parent)
        names = [name for name in self._names[module] if layer and name.startswith(f"{layer[0]}.")] or self._names[
            module
        ]
        self._open.append(
            {
                "name": min(names, key=len),
                "aliases": names,
                "parent": parent,
                "class": type(module).__name__,
                "operator": ranks.operator_of(module),
                "of_language": module in self._language,
                "in_step": module is self._model or bool(self._open and self._open[0]["name"] == ""),
                "step": len(self._steps) - 1,
                "after": len(self._calls) - 1,
                "inputs": _copies((args, kwargs)),
            }
        )

    def save(self, file: Path) -> str:
        self._taps.remove()
        fused: dict[str, list[str]] = {}
        for module in self._names:
            fused |= ranks.fused_names(module)
        torch.save({"steps": self._steps, "calls": self._calls, "fused": dict(fused)}, file)
        return str(file)
