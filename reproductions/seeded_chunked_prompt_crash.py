"""On the CPU, a seeded request ends the engine when its prompt is computed in more than one chunk.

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

llm = LLM(folder, enforce_eager=True, max_num_batched_tokens=256, max_num_seqs=8, **small)
try:
    [output] = llm.generate({"prompt_token_ids": [5] * 300}, SamplingParams(max_tokens=2, seed=1))
except RuntimeError as error:
    print(f"The engine raised {error!r}")
    sys.exit(1)
print(f"The engine gave {output.outputs[0].token_ids}")
