"""Sees calls into a vendor's runtime that a profiler misses, or that happen while none runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from vllm_conformance.core.passing import pass_on as pass_on


class Intercepted:
    """Replaces `owner.name` with a function that counts each call and passes it on."""

    def __init__(self, owner: Any, name: str) -> None:
        self._count = 0
        original: Callable[..., Any] = getattr(owner, name)

        def counted(*args: Any, **kwargs: Any) -> Any:
            self._count += 1
            return pass_on(original, *args, **kwargs)

        setattr(owner, name, counted)

    def drain(self) -> int:
        count, self._count = self._count, 0
        return count
