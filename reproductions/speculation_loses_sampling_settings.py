"""On the CPU, drafts are verified with uninitialised memory in place of temperature, top-k and top-p.

Needs only vLLM. Exits 1 when the fault shows.
"""

import os
import sys
import tempfile

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_ENABLE_V1_MULTIPROCESSING="0")

import torch
import transformers
from vllm import LLM, SamplingParams
from vllm.v1.sample.rejection_sampler import expand_batch_to_tokens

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

ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
llm = LLM(folder, dtype="float32", enforce_eager=True, speculative_config=ngram, **small)
expanded = expand_batch_to_tokens(torch.tensor([0.5, 0.75]), torch.tensor([2, 3], dtype=torch.int32), 3).tolist()
print(f"temperatures 0.5 and 0.75, expanded for three drafts: {expanded}")

prompt = {"prompt_token_ids": list(range(3, 460))}
greedy, sampled = SamplingParams(max_tokens=24, temperature=0), SamplingParams(max_tokens=24, temperature=0.8)
[alone] = llm.generate([prompt], [greedy])
beside, _ = llm.generate([prompt, prompt], [greedy, sampled])
print(f"greedy, alone: {alone.outputs[0].token_ids}\ngreedy, beside a sampled request: {beside.outputs[0].token_ids}")
sys.exit(int(expanded != [0.5, 0.5, 0.75] or alone.outputs[0].token_ids != beside.outputs[0].token_ids))
