"""On the CPU, a Mamba-2 model crashes on a prompt that crosses a block, with prefix caching (the default).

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
config = transformers.GraniteMoeHybridConfig(
    vocab_size=512,
    hidden_size=128,
    num_hidden_layers=2,
    layer_types=["mamba", "attention"],
    num_attention_heads=2,
    num_local_experts=0,
    shared_intermediate_size=128,
    mamba_n_heads=4,
    mamba_d_state=32,
)
transformers.GraniteMoeHybridForCausalLM(config).save_pretrained(folder)
small = {"skip_tokenizer_init": True, "max_model_len": 512, "kv_cache_memory_bytes": 2**27}

llm = LLM(folder, dtype="bfloat16", enforce_eager=True, **small)
try:
    llm.generate({"prompt_token_ids": list(range(10, 410))}, SamplingParams(max_tokens=2))
except IndexError as error:
    sys.exit(f"the request raised {error!r}")
print("the request was served")
