"""Sees a module's calls however they are made. Transformers' code calls `forward` itself, past torch's hooks."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from vllm_conformance.probes.intercept import pass_on

# It gets the module's own `forward` and then the arguments of the call, and makes that call.
Around = Callable[..., Any]


class Taps:
    def __init__(self) -> None:
        self._own: list[tuple[Any, Any]] = []

    def add(self, module: Any, around: Around) -> None:
        self._own.append((module, vars(module).get("forward")))
        # vLLM reads the signature of some.
        module.forward = wraps(module.forward)(partial(around, partial(pass_on, module.forward)))

    def remove(self) -> None:
        while self._own:
            module, own = self._own.pop()
            del module.forward
            if own:
                module.forward = own
