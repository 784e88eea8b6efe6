"""The CPU's 8-bit product is wrong for large codes, on a processor without VNNI.

Needs only vLLM. The assertion fails when the fault shows.
"""

import os

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")

import torch
from vllm import _custom_ops as ops

torch.manual_seed(0)
inputs, weight = torch.randint(-127, 128, (2, 64, 64), dtype=torch.int8)
product = ops.create_onednn_scaled_mm(weight.t(), torch.ones(64), torch.float32, True, False)
served = ops.onednn_scaled_mm(product, inputs, torch.empty(64, 64), torch.ones(64, 1), None, None, None)
expected = inputs.float() @ weight.float().t()
error = (served - expected).norm() / expected.norm()
print(f"The product of two integer matrices is off by {error:.1%}")
assert error < 1e-6
