"""With a drafter and async scheduling, the V1 runner lets a stop token through before `min_tokens`.

Needs only vLLM. Exits 1 when the fault shows. With the argument `sync`, it runs the control, which exits 0.
"""

import os
import sys
import tempfile

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
os.environ.update(VLLM_USE_V2_MODEL_RUNNER="0")

import torch
import transformers
from vllm import LLM, SamplingParams
from vllm.platforms import current_platform

MIN_TOKENS, STOPS = 8, list(range(3, 400))
is_async = sys.argv[1:] != ["sync"]
own_update = type(current_platform).check_and_update_config


def keep_scheduling(cls, config):
    """The CPU platform would turn it off."""
    own_update(config)
    config.scheduler_config.async_scheduling = is_async


def tiny_llama(seed):
    torch.manual_seed(seed)
    folder = tempfile.mkdtemp()
    sizes = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256}
    config = transformers.LlamaConfig(num_hidden_layers=2, num_attention_heads=2, initializer_range=0.1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


type(current_platform).check_and_update_config = classmethod(keep_scheduling)
drafter = {"method": "draft_model", "model": tiny_llama(1), "num_speculative_tokens": 3}
small = {"skip_tokenizer_init": True, "max_model_len": 512, "kv_cache_memory_bytes": 2**27}
llm = LLM(tiny_llama(0), enforce_eager=True, async_scheduling=is_async, speculative_config=drafter, **small)

settings = SamplingParams(max_tokens=16, temperature=0, min_tokens=MIN_TOKENS, stop_token_ids=STOPS)
results = llm.generate([{"prompt_token_ids": list(range(first, first + 9))} for first in range(3, 11)], settings)
outputs = [list(result.outputs[0].token_ids) for result in results]
early = [tokens for tokens in outputs if set(STOPS).intersection(tokens[:MIN_TOKENS])]
print(f"{len(early)} of {len(outputs)} outputs hold a stop token among their first {MIN_TOKENS}: {early}")
sys.exit(int(bool(early)))
