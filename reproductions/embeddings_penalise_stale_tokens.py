"""A prompt of embeddings gets the repetition penalty of the tokens that an earlier request left in its row.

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
sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=512, **sizes)).save_pretrained(folder)
small = {"skip_tokenizer_init": True, "max_model_len": 512, "kv_cache_memory_bytes": 2**27}
llm = LLM(folder, dtype="bfloat16", enforce_eager=True, enable_prompt_embeds=True, **small)

prompt = {"prompt_embeds": torch.randn(8, 128).bfloat16()}
settings = SamplingParams(temperature=0, max_tokens=8, repetition_penalty=2.0, ignore_eos=True)
before = llm.generate(prompt, settings)[0].outputs[0].token_ids
llm.generate({"prompt_token_ids": list(before)}, SamplingParams(max_tokens=1))
after = llm.generate(prompt, settings)[0].outputs[0].token_ids
print(f"The same greedy request gave {before}, and after another request {after}")
sys.exit(int(before != after))
