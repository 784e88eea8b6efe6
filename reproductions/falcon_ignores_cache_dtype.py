"""Falcon accepts kv_cache_dtype="fp8", and keeps its keys and values in 16 bits.

Needs only vLLM, on a device that has an fp8 cache. A CPU needs AVX-512 for that. Exits 1 when the fault shows.
"""

import os
import sys
import tempfile

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_ENABLE_V1_MULTIPROCESSING="0")

import transformers
from vllm import LLM

config = transformers.FalconConfig(vocab_size=512, hidden_size=128, num_hidden_layers=2, num_attention_heads=2)
small = {"skip_tokenizer_init": True, "max_model_len": 512, "kv_cache_memory_bytes": 2**27}
with tempfile.TemporaryDirectory() as folder:
    transformers.FalconForCausalLM(config).save_pretrained(folder)
    llm = LLM(folder, dtype="bfloat16", enforce_eager=True, kv_cache_dtype="fp8", **small)

layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
held = {layer.kv_cache.dtype for layer in layers}
print(f"The cache holds {held}")
sys.exit(any(dtype.itemsize > 1 for dtype in held))
