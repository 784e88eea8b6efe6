"""Watches TorchDynamo: each function that it compiles, the guard that made it, and its cache limit."""

from __future__ import annotations

import logging
import re
import sys
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
import torch._dynamo
from torch._dynamo import convert_frame
from torch._dynamo.eval_frame import OptimizedModule

from vllm_conformance.probes import Calls, Compilation, Probe
from vllm_conformance.probes.intercept import pass_on


def fresh_function() -> Any:
    """A function that Dynamo has never seen: its caches are keyed by code object."""

    def template(values: Any, step: str = "") -> Any:
        return values * 3 + len(step)

    return FunctionType(template.__code__.replace(co_name="provoked"), globals(), argdefs=("",))


class History(logging.Handler):
    """Everything since before the model loaded, as the cache limit can be reached in warmup too."""

    def __init__(self) -> None:
        super().__init__()
        self.compilations: list[Compilation] = []
        self.limit_hits: list[str] = []
        self._modules: list[Any] = []

    def start(self) -> None:
        convert_frame.log.addHandler(self)
        compile_frame = convert_frame._compile

        # Dynamo's public callbacks name no function, and `torch._dynamo.reset` clears them.
        def recording(code: Any, *args: Any, **kwargs: Any) -> Any:
            module = _wrapped_module(sys._getframe())
            failures = torch._dynamo.utils.guard_failures[code]
            before = len(failures)
            try:
                return pass_on(compile_frame, code, *args, **kwargs)
            finally:
                function = f"{code.co_name} ({code.co_filename}:{code.co_firstlineno})"
                cause = _guards(failures[before:])
                self.compilations.append(Compilation(function, cause, type(module).__name__ if module else ""))
                self._modules.append(module)

        convert_frame._compile = recording

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if "hit config." in message:
            self.limit_hits.append(" ".join(message.partition("To log all")[0].split()))

    def graphs_of(self, layer: Any) -> tuple[Compilation, ...]:
        pairs = zip(self.compilations, self._modules, strict=True)
        return tuple(compilation for compilation, module in pairs if module is layer)

    def sees_limit(self) -> bool:
        """Reach the limit with a function made for that, and say whether it showed."""
        before = len(self.limit_hits)
        with (
            torch._dynamo.config.patch(cache_size_limit=1, disable=False),
            torch.compiler.set_stance("default"),
        ):
            compiled = torch.compile(fresh_function(), backend="eager")
            compiled(torch.ones(2), "a")
            compiled(torch.ones(2), "bb")
        seen = len(self.limit_hits) > before
        del self.limit_hits[before:]
        return seen


def _guards(reasons: list[str]) -> str:
    """Each cached graph failed a guard of its own, and any of them may be the telling one."""
    guards = dict.fromkeys(re.sub(r"^\S+/\S+: |\s+#.*", "", reason.partition("\n")[0]) for reason in reasons)
    return " | ".join(guards)[:600] or "none; this is its first graph"


def _wrapped_module(frame: FrameType | None) -> Any:
    """The module inside the innermost torch.compile wrapper on the stack."""
    while frame:
        if frame.f_code.co_name in ("__call__", "_call_impl"):
            caller = frame.f_locals.get("self")
            if isinstance(caller, OptimizedModule):
                return caller._orig_mod
        frame = frame.f_back
    return None


HISTORY = History()


def resumptions(calls: Calls) -> dict[CodeType, int]:
    """Dynamo goes on after a graph break in a function of its own making."""
    return {code: count for code, count in calls.counts.items() if code.co_name.startswith("torch_dynamo_resume_in")}


def graph_breaks() -> list[Compilation]:
    """Each function on the way to a break is broken too, so only the innermost of them is named."""
    broken = [each for each in torch._dynamo.utils.graph_break_reasons if each.user_stack]
    outer = {(frame.filename, frame.lineno) for each in broken for frame in each.user_stack[:-1]}
    causes = {
        f"{Path(frame.filename).name} in {frame.name}": each.reason.strip().partition("\n")[0]
        for each in broken
        if ((frame := each.user_stack[-1]).filename, frame.lineno) not in outer
    }
    return [Compilation(place, cause) for place, cause in causes.items()]


class Dynamo(Probe):
    name = "dynamo"

    def __init__(self, worker: Any) -> None:
        super().__init__(worker)
        self._reported = len(HISTORY.compilations)

    def compilations(self) -> list[Compilation]:
        new = HISTORY.compilations[self._reported :]
        self._reported += len(new)
        return new

    def provoke(self) -> None:
        with torch._dynamo.config.patch(disable=False), torch.compiler.set_stance("default"):
            torch.compile(fresh_function(), backend="eager")(torch.ones(2))

    def signals(self, calls: Calls) -> dict[str, int]:
        entries = [count for code, count in calls.counts.items() if code.co_name == "compile_wrapper"]
        return {"dynamo": sum(entries)}
