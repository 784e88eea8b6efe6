"""A request's top logprobs are lost when its neighbour in the batch sets logprob_token_ids.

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
prompt = {"prompt_token_ids": [5, 6, 7]}
top = SamplingParams(max_tokens=1, temperature=0, logprobs=3)
chosen = SamplingParams(max_tokens=1, temperature=0, logprobs=2, logprob_token_ids=[20, 21])
[alone] = llm.generate([prompt], [top])
beside, _ = llm.generate([prompt, prompt], [top, chosen])
rows = [{token: entry.logprob for token, entry in output.outputs[0].logprobs[0].items()} for output in (alone, beside)]
print(f"alone: {rows[0]}\nbeside: {rows[1]}")
sys.exit(int(rows[0].keys() != rows[1].keys()))
