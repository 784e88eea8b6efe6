"""Compares a model's passes before and after its layers are wrapped.

The wrappers are torch.compile's own, but told not to compile: any difference then comes from the wrapping.
"""

from __future__ import annotations

import linecache
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from vllm_conformance.core.facts import LayerCall, WrappingTrial
from vllm_conformance.engine.child import regions
from vllm_conformance.probes.intercept import pass_on


@dataclass
class _Pass:
    outputs: list[tuple[str, Any]] = field(default_factory=list)
    # Each instruction that the code around the layers ran: file, line and offset.
    path: list[tuple[str, int, int]] = field(default_factory=list)


class Trial:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._passes: list[_Pass] = []
        self._in_layer = False
        layers = regions.layers(model)
        for name, layer in layers.items():
            layer.forward = self._recording(name, layer.forward)
        self._model_files = _files_around(model, set(layers.values()))

    def _recording(self, name: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        def record(*args: Any, **kwargs: Any) -> Any:
            self._in_layer = True
            try:
                output = pass_on(forward, *args, **kwargs)
            finally:
                self._in_layer = False
            # The first row only: a backend that pads may leave anything in the rest. Decode steps cover the prompt.
            leaves = (torch.atleast_2d(leaf) for leaf in tree_leaves(output) if torch.is_tensor(leaf))
            tensors = [leaf.flatten(0, -2)[:1].flatten().detach().float().cpu() for leaf in leaves]
            self._passes[-1].outputs.append((name, torch.cat([torch.zeros(0), *tensors])))
            return output

        return record

    def start_pass(self, wrapped: bool) -> None:
        sys.settrace(None)
        if wrapped:
            torch.compiler.set_stance("force_eager")
            regions.wrap(self._model)
        self._passes.append(_Pass())
        sys.settrace(self._trace)

    def _trace(self, frame: FrameType, event: str, _: Any) -> Any:
        file = frame.f_code.co_filename
        if self._in_layer or file not in self._model_files:
            return None
        frame.f_trace_opcodes = True
        if event == "opcode":
            self._passes[-1].path.append((file, frame.f_lineno, frame.f_lasti))
        return self._trace

    def result(self) -> WrappingTrial:
        sys.settrace(None)
        first, plain, wrapped = self._passes
        return WrappingTrial(_calls(plain, first), _calls(wrapped, first), False, lines=_turns(plain, wrapped))


def _files_around(model: Any, layers: set[Any]) -> set[str]:
    """The source files of the modules that hold the layers, torch's own aside."""
    owners = [module for module in model.modules() if not layers.isdisjoint(module.modules())]
    names = {cls.__module__ for owner in owners for cls in type(owner).__mro__}
    return {getattr(sys.modules[name], "__file__", "") for name in names if not name.startswith("torch.")}


def _calls(later: _Pass, first: _Pass) -> tuple[LayerCall, ...]:
    calls = []
    for index, (name, output) in enumerate(later.outputs):
        distance = float("inf")
        if index < len(first.outputs) and output.shape == (expected := first.outputs[index][1]).shape:
            distance = float((output - expected).norm() / expected.norm().clamp_min(1e-30))
        calls.append(LayerCall(name, distance))
    return tuple(calls)


def _turns(plain: _Pass, wrapped: _Pass) -> tuple[str, ...]:
    """The last line that both passes ran before they parted."""
    pairs = enumerate(zip(plain.path, wrapped.path, strict=False))
    shared = next((index for index, (ours, theirs) in pairs if ours != theirs), len(wrapped.path))
    if not shared or plain.path == wrapped.path:
        return ()
    file, line, _ = wrapped.path[shared - 1]
    return (f"{file}:{line}: {linecache.getline(file, line).strip()}",)
