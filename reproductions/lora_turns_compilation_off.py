"""On the CPU, enable_lora replaces the requested compilation mode with NONE, and logs nothing about it.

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

llm = LLM(folder, dtype="bfloat16", enable_lora=True, compilation_config={"mode": 3}, **small)
llm.generate({"prompt_token_ids": [5, 6, 7]}, SamplingParams(max_tokens=4, temperature=0))
mode = llm.llm_engine.vllm_config.compilation_config.mode
print(f"mode in force: {mode!r}")
sys.exit(int(mode == 0))
