"""Finds backend declarations, and the one that fits a vLLM platform."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from vllm_conformance.backends.declaration import Backend, Fallback, Limits, Mode, Proof
from vllm_conformance.errors import UsageError

__all__ = ["Backend", "Fallback", "Limits", "Mode", "Proof", "backend_for", "known_backends"]

GROUP = "vllm_conformance.backends"
# A checkout that was never installed has no entry points, so these stand in for the package's own.
BUILT_IN = {"cpu": "vllm_conformance.backends.cpu:CPU"}


@cache
def known_backends() -> dict[str, Backend]:
    targets = BUILT_IN | {point.name: point.value for point in entry_points(group=GROUP)}
    return {name: _load(name, target) for name, target in targets.items()}


def _load(name: str, target: str) -> Backend:
    try:
        backend = EntryPoint(name, target, GROUP).load()
    except Exception as error:
        raise UsageError(f"the declaration of backend {name!r} ({target}) does not load: {error}") from error
    if not isinstance(backend, Backend) or backend.name != name:
        raise UsageError(f"entry point {name!r} ({target}) must be a Backend named {name!r}")
    return backend


def backend_for(platform_classes: Sequence[str]) -> Backend | None:
    """The declaration for a platform, given the qualified names of its class and base classes."""
    for platform in platform_classes:
        for backend in known_backends().values():
            if platform in backend.platforms:
                return backend
    return None
