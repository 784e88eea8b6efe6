"""The CPU's rotary op gives another result when its input has an axis for the heads, as LFM2's and MLA's have.

Needs only vLLM. Exits 1 when the fault shows.
"""

import os
import sys

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")

import torch
from vllm._custom_ops import rotary_embedding

TOKENS, HEADS, SIZE = 6, 4, 64
torch.manual_seed(0)
query = torch.randn(TOKENS, HEADS, SIZE)
angles = torch.rand(TOKENS, SIZE // 2) * 3
table = torch.cat([angles.cos(), angles.sin()], dim=1)
cos, sin, (low, high) = angles.cos()[:, None], angles.sin()[:, None], query.chunk(2, dim=2)
expected = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=2)

errors = []
for shape in ((TOKENS, HEADS * SIZE), (TOKENS, HEADS, SIZE)):
    rotated = query.clone()
    rotary_embedding(torch.arange(TOKENS), rotated.view(shape), query.clone().view(shape), SIZE, table, True)
    errors.append(float((rotated - expected).abs().max()))
    print(f"Largest error with a query of shape {shape}: {errors[-1]:.2g}")
sys.exit(int(max(errors) > 1e-4))
