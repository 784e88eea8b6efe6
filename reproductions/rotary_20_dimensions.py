"""The CPU's rotary op ends in a segmentation fault on 20 rotary dimensions, as StableLM 3B has. 32 are fine.

Needs only vLLM, on an x86 CPU with AVX512-BF16 or without AVX-512. The process dies when the fault shows.
"""

import os

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")

import torch
from vllm._custom_ops import rotary_embedding

for dimensions in (32, 20):
    query, key = torch.ones(2, 6, 2 * 80, dtype=torch.bfloat16)
    rotary_embedding(torch.arange(6), query, key, 80, torch.ones(6, dimensions, dtype=torch.bfloat16), True)
    print(f"{dimensions} rotary dimensions: done", flush=True)
