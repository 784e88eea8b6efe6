"""On the CPU, a request's seed is ignored when the batch also holds an unseeded request.

Needs only vLLM. Exits 1 when the fault shows.
"""

import os
import sys
import tempfile

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_ENABLE_V1_MULTIPROCESSING="0")

import torch
import transformers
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
prompts = [{"prompt_token_ids": [5, 6, 7]}] * 2
settings = [SamplingParams(max_tokens=8, seed=1), SamplingParams(max_tokens=8)]
first, second = (llm.generate(prompts, settings)[0].outputs[0].token_ids for _ in range(2))
print(f"the seeded request gave {first}, then {second}")
sys.exit(int(first != second))
