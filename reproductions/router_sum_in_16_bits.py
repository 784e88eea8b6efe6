"""Without renormalisation, the CPU's router takes its softmax's sum in bf16, so a token's shares are all off alike.

Needs only vLLM. Exits 1 when the fault shows.
"""

import os
import sys

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")

import torch
from vllm.model_executor.layers.fused_moe.router.cpu_router import _softmax_topk

torch.manual_seed(0)
scores = torch.randn(256, 60).bfloat16()
shares, experts = _softmax_topk(scores, 4, False)
expected = scores.double().softmax(1).gather(1, experts.long())
error, rounding = ((each / expected - 1).abs().max() for each in (shares, expected.bfloat16()))
print(f"Largest relative error {error:.4f}; rounding the right shares to bf16 gives {rounding:.4f}")
sys.exit(int(error > 3 * rounding))
