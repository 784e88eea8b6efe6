"""Marks the place where the suite hands a call on to the engine."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def pass_on(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """How a wrapper calls what it wraps. What is raised under this frame is blamed on the engine."""
    return function(*args, **kwargs)
