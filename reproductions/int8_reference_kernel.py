"""Without AVX-512, an 8-bit layer with a fixed input scale is very slow in bfloat16.

Needs only vLLM. The assertion fails when the fault shows. With ONEDNN_VERBOSE=1, oneDNN names its kernel `ref_int8`.
"""

import os
import timeit

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")

import torch
from vllm import _custom_ops as ops

inputs, weight = torch.randint(-127, 128, (2, 256, 256), dtype=torch.int8)


def seconds(dtype):
    product = ops.create_onednn_scaled_mm(weight.t(), torch.ones(256), dtype, False, False)
    arguments = (product, inputs, torch.empty(256, 256, dtype=dtype), torch.ones(1, 1), None, None, None)
    return min(timeit.repeat(lambda: ops.onednn_scaled_mm(*arguments), number=1, repeat=5))


ratio = seconds(torch.bfloat16) / seconds(torch.float32)
print(f"The product takes {ratio:.0f} times as long in bfloat16 as in float32")
assert ratio < 10
