"""Counts what a rank runs in a step. Both profilers work below Python, so nothing compiles anew."""

from __future__ import annotations

import contextlib
import cProfile
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch.autograd.profiler import profile, record_function

from vllm_conformance.core.census import Census, Counts, LayerCode
from vllm_conformance.engine.child import libraries, regions
from vllm_conformance.engine.child.taps import Taps
from vllm_conformance.internals import ranks
from vllm_conformance.probes import Calls
from vllm_conformance.probes.dynamo import resumptions
from vllm_conformance.probes.intercept import pass_on

IN_LAYER = "in layer "
# The host needs a value before it can go on, or before it knows the shape of the result.
WAITING = re.compile(r"aten::(_local_scalar_dense|nonzero|equal|masked_select|_?unique\w*)")
# Where the host is the device these copy nothing, but the same code would wait on any other.
READING = re.compile(r"<method '(tolist|numpy|cpu)' of 'torch\.")
SYNCHRONISING = re.compile(r"<(built-in )?method \S*(synchronize)\b")


class Counting:
    def __init__(self, model: Any, device_type: str | None, is_uncompiled: bool) -> None:
        """`model` is None where torch cannot see it. A tap on a compiled layer would make it compile again."""
        named = regions.unwrapped(model).named_modules() if model is not None else ()
        self._modules = {name.replace("._orig_mod", ""): each for name, each in named if name}
        self._tapped = self._modules if is_uncompiled else {}
        self._device_type = device_type
        self._of_layer: defaultdict[str, set[str]] = defaultdict(set)
        self._steps: list[Counts] = []
        self._undo = contextlib.ExitStack()

    def start(self) -> None:
        taps = Taps()
        self._undo.callback(taps.remove)
        for name, module in self._tapped.items():
            taps.add(module, partial(_in_scope, IN_LAYER + name))
        self._undo.enter_context(_naming_triton_kernels())
        self._torch: Any = self._undo.enter_context(profile(use_kineto=True, record_shapes=True))
        self._python = self._undo.enter_context(cProfile.Profile())

    def stop(self, signals_of: Callable[[Calls], Mapping[str, int]]) -> None:
        self._undo.close()
        entries = self._python.getstats()
        calls = Calls.among(entries)
        signals, operators, waits, copies = Counter(signals_of(calls)), Counter[str](), self._python_waits(entries), 0
        for event, layer, is_inner in self._events(self._torch.kineto_results.experimental_event_tree()):
            name, devices = event.name, _devices(event)
            operators[name] += not is_inner
            if layer and libraries.package_of_operator(name):
                self._of_layer[layer].add(name)
            is_copy = name == "aten::copy_" and len({*devices}) > 1 and "cpu" in devices
            copies += is_copy
            blocks = is_copy and devices[0] == "cpu" and event.extra_fields.inputs[-1] is not True
            if blocks or (WAITING.fullmatch(name) and self._device_type in devices):
                waits[f"{name} in {type(self._modules[layer]).__name__}" if layer else name] += 1
        graphs = signals["whole-graph"] + signals["graph-pieces"] or signals["inductor"] or signals["dynamo"]
        breaks = {_place(code): count for code, count in resumptions(calls).items()}
        self._steps.append(Counts(dict(+operators), graphs, breaks, copies, dict(waits)))

    def census(self, phases: Sequence[str]) -> Census:
        """`phases` names each step's."""
        steps = list(zip(phases, self._steps, strict=True))
        layers = {name: self._layer(name, module) for name, module in self._modules.items()}
        packages = {libraries.package_of_operator(name) for step in self._steps for name in step.operators}
        packages.update(*(layer.libraries for layer in layers.values()))
        seen = {name: layer for name, layer in layers.items() if layer != LayerCode(layer.kind)}
        most = {phase: Counts.most_of(counts for own, counts in steps if own == phase) for phase in phases}
        return Census(most, seen, libraries.versions(packages - {""}))

    def _events(self, events: Iterable[Any], layer: str = "", in_aten: bool = False) -> Iterator[tuple[Any, str, bool]]:
        """Each operator, its innermost layer, and whether it is only a part of one of torch's own."""
        for event in events:
            name, is_aten = event.name, event.name.startswith("aten::")
            if name.startswith(IN_LAYER):
                self._of_layer.setdefault(name.removeprefix(IN_LAYER), set())
                yield from self._events(event.children, name.removeprefix(IN_LAYER))
                continue
            if "::" in name or name.startswith("triton_"):
                yield event, layer, in_aten and is_aten
            yield from self._events(event.children, layer, is_aten)

    def _python_waits(self, entries: Iterable[Any]) -> Counter[str]:
        waits: Counter[str] = Counter()
        for caller in (each for each in entries if isinstance(each.code, CodeType)):
            # Such a function may call another of that name.
            for call in (caller.calls or ()) if caller.code.co_name != "synchronize" else ():
                text = call.code if isinstance(call.code, str) else f"<method {call.code.co_name}>"
                if found := SYNCHRONISING.match(text) or (self._device_type == "cpu" and READING.match(text)):
                    waits[f"{found.groups()[-1]} in {_place(caller.code)}"] += call.callcount
        return waits

    def _layer(self, name: str, module: Any) -> LayerCode:
        chosen, operators = ranks.choice_of(module), self._of_layer.get(name)
        packages = {*map(libraries.package_of_operator, operators or ())}
        if not ranks.is_native(chosen):
            packages |= {*map(libraries.package_of_code, (chosen, type(module).forward))}
            # Unseen, a custom op is taken at its word.
            packages |= {"vllm"} if not self._tapped and ranks.is_custom_op(module) and not any(packages) else set()
        shown = None if operators is None else sorted(operators)
        return LayerCode(type(module).__name__, getattr(chosen, "__qualname__", ""), shown, sorted(packages - {""}))


def _in_scope(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # A helper that was compiled by itself may hold a layer.
    with contextlib.nullcontext() if torch.compiler.is_compiling() else record_function(name):
        return function(*args, **kwargs)


@contextlib.contextmanager
def _naming_triton_kernels() -> Iterator[None]:
    """Triton launches them past torch's dispatcher."""
    owners = [getattr(sys.modules.get("triton.runtime.jit"), "JITFunction", None)]
    owners += [getattr(sys.modules.get("triton.runtime.interpreter"), "InterpretedFunction", None)]
    with contextlib.ExitStack() as undo:
        for owner in filter(None, owners):

            def run(kernel: Any, *args: Any, _own: Any = owner.run, **kwargs: Any) -> Any:
                return _in_scope(f"triton::{kernel.fn.__name__}", pass_on, _own, kernel, *args, **kwargs)

            undo.callback(setattr, owner, "run", owner.run)
            owner.run = run
        yield


def _devices(event: Any) -> list[str]:
    if not (event.name == "aten::copy_" or WAITING.fullmatch(event.name)):
        return []
    return [each.device.type for each in event.extra_fields.inputs if hasattr(each, "device")]


def _place(code: CodeType) -> str:
    """Without a line, so that it stays the same from one release to the next."""
    return f"{Path(code.co_filename).name} in {re.sub(r'^torch_dynamo_resume_in_|_at_[0-9]+$', '', code.co_name)}"
