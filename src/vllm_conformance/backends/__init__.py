"""Finds backend declarations, and the one that fits a vLLM platform."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from vllm_conformance.backends.declaration import Backend, Fallback, Gap, Limits, Mode, Need, Proof, Provision, Variant
from vllm_conformance.core.errors import UsageError

__all__ = [
    "Backend",
    "Fallback",
    "Gap",
    "Limits",
    "Mode",
    "Need",
    "Proof",
    "Provision",
    "Variant",
    "backend_for",
    "known_backends",
]

GROUP = "vllm_conformance.backends"
# A checkout that was never installed has no entry points, so these stand in for the package's own.
BUILT_IN = {
    "cpu": "vllm_conformance.backends.cpu:CPU",
    "cuda": "vllm_conformance.backends.gpu:CUDA",
    "rocm": "vllm_conformance.backends.gpu:ROCM",
    "xpu": "vllm_conformance.backends.gpu:XPU",
    "hpu": "vllm_conformance.backends.hpu:HPU",
    "tpu": "vllm_conformance.backends.tpu:TPU",
    "tt": "vllm_conformance.backends.tt:TT",
    "npu": "vllm_conformance.backends.npu:NPU",
    "spyre": "vllm_conformance.backends.spyre:SPYRE",
    "generic": "vllm_conformance.backends.generic:GENERIC",
}
NO_PLATFORM = "vllm.platforms.interface.UnspecifiedPlatform"


@cache
def known_backends() -> dict[str, Backend]:
    # A vendor's declaration replaces the built-in one of its name, whichever is found first.
    points = [point for point in entry_points(group=GROUP) if point.value != BUILT_IN.get(point.name)]
    targets = BUILT_IN | {point.name: point.value for point in points}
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
    """The declaration for a platform, given the qualified names of its class and its bases; None for no platform."""
    if not platform_classes or platform_classes[0] == NO_PLATFORM:
        return None
    backends = known_backends()
    # A subclass from another package may be another vendor's device, so its base's backend runs only if it is named.
    package = platform_classes[0].partition(".")[0]
    for platform in platform_classes:
        for backend in sorted(backends.values(), key=lambda each: -len(each.bases)):
            if platform in backend.platforms and platform.startswith(f"{package}."):
                return backend
    return backends["generic"]
