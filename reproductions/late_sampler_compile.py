"""On the CPU, the random sampler compiles at its first request, and again at a new batch size.

Needs only vLLM. Exits 1 when the fault shows.
"""

import os
import sys
import tempfile

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_ENABLE_V1_MULTIPROCESSING="0")

import torch
import transformers
from torch._dynamo.utils import counters
from vllm import LLM, SamplingParams

torch.manual_seed(0)
folder = tempfile.mkdtemp()
config = transformers.LlamaConfig(
    vocab_size=512,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=2,
    initializer_range=0.1,
)
transformers.LlamaForCausalLM(config).save_pretrained(folder)
small = {"skip_tokenizer_init": True, "max_model_len": 512, "kv_cache_memory_bytes": 2**27}

llm = LLM(folder, enforce_eager=True, **small)
compiled = {}
for size in (1, 2):
    before = counters["stats"]["unique_graphs"]
    llm.generate([{"prompt_token_ids": [5, 6, 7]}] * size, SamplingParams(max_tokens=2, temperature=1))
    compiled[size] = counters["stats"]["unique_graphs"] - before
print(f"graphs compiled, by batch size: {compiled}")
sys.exit(int(any(compiled.values())))
