"""Triton kernels that compile, or load from Triton's disk cache, on their first launch."""

from __future__ import annotations

import os
from typing import Any

from vllm_conformance.internals import for_probes
from vllm_conformance.probes import Compilation, Probe
from vllm_conformance.probes.intercept import pass_on


class TritonJit(Probe):
    name = "triton"

    def __init__(self, worker: Any) -> None:
        super().__init__(worker)
        self._seen: list[Compilation] = []
        self._provoking = False
        if self.applies():
            _tolerate_unserialisable_constants()
            owner, attribute = _hook_slot()
            self._earlier_hook = getattr(owner, attribute)
            setattr(owner, attribute, self._on_compile)

    def applies(self) -> bool:
        # The interpreter compiles no kernel.
        return for_probes.warms_triton_up(self.worker) and os.environ.get("TRITON_INTERPRET") != "1"

    def _on_compile(self, **event: Any) -> Any:
        self._seen.append(Compilation(event["fn"].name, str(event["key"])))
        # vLLM's own monitor may be set to raise, and the probe's kernel is none of its business.
        if self._earlier_hook is None or self._provoking:
            return None
        return pass_on(self._earlier_hook, **event)

    def compilations(self) -> list[Compilation]:
        seen, self._seen = self._seen, []
        return seen

    def provoke(self) -> None:
        import torch
        import triton

        from vllm_conformance.probes.triton_kernel import conformance_canary

        self._provoking = True
        try:
            # Each new JIT wrapper starts with an empty cache.
            triton.jit(conformance_canary)[(1,)](torch.zeros(1, device=for_probes.device_type()))
        finally:
            self._provoking = False


def _hook_slot() -> tuple[Any, str]:
    import triton

    if hasattr(triton, "knobs"):
        return triton.knobs.runtime, "jit_post_compile_hook"
    # Triton-Ascend follows Triton 3.2, which has no knobs.
    return triton.JITFunction, "compiled_hook"


def _tolerate_unserialisable_constants() -> None:
    """Once any hook is set, Triton writes each kernel's constants as JSON, and some of vLLM's are not."""
    from triton.runtime import jit

    serialise = jit.serialize_specialization_data

    def serialise_if_possible(*args: Any, **kwargs: Any) -> Any:
        try:
            return pass_on(serialise, *args, **kwargs)
        except (TypeError, ValueError):
            return None

    jit.serialize_specialization_data = serialise_if_possible
