"""The kernel that the Triton probe compiles. Triton reads its source, and resolves `tl` as a global."""

import triton.language as tl


def conformance_canary(target: tl.tensor) -> None:
    tl.store(target, 1.0)
