"""Makes the reference round as an accelerator does."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

PRODUCTS = {
    torch.nn.functional.linear,
    torch.matmul,
    torch.Tensor.matmul,
    torch.bmm,
    torch.baddbmm,
    torch.addmm,
}


class AccumulateInFp32(TorchFunctionMode):
    """Computes 16-bit matrix products in fp32 and rounds once. Most hosts' own 16-bit kernels are far slower."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function not in PRODUCTS or kwargs:
            return function(*args, **kwargs or {})
        return function(*(arg if arg is None else arg.float() for arg in args)).to(args[0].dtype)


@contextlib.contextmanager
def fp8_keys_and_values(model: Any, enabled: bool) -> Iterator[None]:
    """Rounds keys and values to e4m3 at scale 1, as an fp8 KV cache without calibration does."""
    if not enabled:
        yield
        return
    source: Any = sys.modules[type(model).__module__]
    attend = source.eager_attention_forward

    def attend_rounded(module: Any, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        key, value = (tensor.to(torch.float8_e4m3fn).to(tensor.dtype) for tensor in (key, value))
        return attend(module, query, key, value, *args, **kwargs)

    source.eager_attention_forward = attend_rounded
    try:
        yield
    finally:
        source.eager_attention_forward = attend
