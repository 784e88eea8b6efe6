"""The CPU's fp8 KV cache cuts keys and values toward zero, where it should round them to the nearest.

Needs only vLLM, on a CPU with AVX-512. The assertion fails when the fault shows.
"""

import os

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")

import torch
from vllm._custom_ops import cpu_attn_reshape_and_cache

torch.manual_seed(0)
values = torch.randn(32, 1, 64).bfloat16()
key_cache, value_cache = torch.zeros(2, 1, 1, 32, 64, dtype=torch.uint8)
cpu_attn_reshape_and_cache(values, values, key_cache, value_cache, torch.arange(32), "vec", kv_cache_dtype="fp8")

stored = value_cache.view(torch.float8_e4m3fn).float().flatten()
rounded = values.to(torch.float8_e4m3fn).float().flatten()
for name, kept in (("vLLM", stored), ("torch", rounded)):
    print(f"{name} keeps {kept.norm() / values.float().norm():.1%} of the values' size")
assert torch.equal(stored, rounded), f"{(stored != rounded).sum()} of {len(stored)} values are not the nearest"
