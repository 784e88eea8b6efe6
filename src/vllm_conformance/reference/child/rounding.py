"""Makes the reference round as an accelerator does."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from vllm_conformance.reference.protocol import RoundKeysAndValues

FP8_DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
PRODUCTS = {
    torch.nn.functional.linear,
    torch.nn.functional.conv1d,
    torch.nn.functional.conv2d,
    torch.nn.functional.conv3d,
    torch.matmul,
    torch.Tensor.matmul,
    torch.bmm,
    torch.Tensor.baddbmm,
    torch.addmm,
}


class AccumulateInFp32(TorchFunctionMode):
    """Computes 16-bit products and convolutions in fp32 and rounds once. Most hosts' 16-bit kernels are slower."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in PRODUCTS:
            return function(*args, **kwargs or {})
        wide = {name: _widened(value) for name, value in (kwargs or {}).items()}
        return function(*map(_widened, args), **wide).to(args[0].dtype)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) else value


def rounded_copy(model: Any, dtype: Any) -> Any:
    rounded = copy.deepcopy(model)
    for weight in rounded.parameters():  # Buffers stay: RoPE's frequencies are fp32 in every dtype.
        weight.data = weight.data.to(dtype)
    # Attention kernels add ALiBi in fp32. Rounding it, as Transformers does, would loosen the bound ninefold.
    if build := getattr(getattr(rounded, "base_model", None), "build_alibi_tensor", None):
        rounded.base_model.build_alibi_tensor = lambda mask, heads, dtype: build(mask, heads, torch.float32)
    return rounded


@contextlib.contextmanager
def keys_and_values(model: Any, rounding: RoundKeysAndValues | None) -> Iterator[None]:
    if not rounding:
        yield
        return

    def through_fp8(tensor: Any) -> Any:
        return tensor.to(FP8_DTYPES[rounding.format]).to(tensor.dtype)

    source: Any = sys.modules[type(model.get_decoder()).__module__]
    attend = source.eager_attention_forward

    def attend_rounded(module: Any, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        # Some GPU kernels round the query too and others do not, so that counts as noise.
        query = query if query.dtype == torch.float32 else through_fp8(query)
        return attend(module, query, through_fp8(key), through_fp8(value), *args, **kwargs)

    source.eager_attention_forward = attend_rounded
    try:
        yield
    finally:
        source.eager_attention_forward = attend
