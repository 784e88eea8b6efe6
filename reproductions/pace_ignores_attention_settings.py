"""pace-vllm's attention takes ALiBi's slopes and the soft cap, and uses neither.

Give `bloom` or `gemma2`. Needs only vLLM and the plugin. Exits 1 when the fault shows.
"""

import os
import sys
import tempfile

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_ENABLE_V1_MULTIPROCESSING="0")

import torch
import transformers
from vllm import LLM, SamplingParams

SIZES = {"vocab_size": 512, "hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
OF_GEMMA = {"intermediate_size": 256, "num_key_value_heads": 2, "head_dim": 64, "query_pre_attn_scalar": 4}
CONFIGS = {
    "bloom": transformers.BloomConfig(**SIZES, initializer_range=0.1),
    "gemma2": transformers.Gemma2Config(**SIZES, **OF_GEMMA, attn_logit_softcapping=1.0, initializer_range=0.1),
}

torch.manual_seed(0)
folder, prompt = tempfile.mkdtemp(), list(range(3, 67))
model = transformers.AutoModelForCausalLM.from_config(CONFIGS[sys.argv[1]], attn_implementation="eager").eval()
model.save_pretrained(folder)
small = {"skip_tokenizer_init": True, "max_model_len": 128, "kv_cache_memory_bytes": 2**27}
llm = LLM(folder, dtype="bfloat16", enforce_eager=True, **small)

[output] = llm.generate({"prompt_token_ids": prompt}, SamplingParams(max_tokens=1, prompt_logprobs=0))
given = torch.tensor([row[token].logprob for row, token in zip(output.prompt_logprobs[1:], prompt[1:], strict=True)])
expected = model(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
error = (given - expected).square().mean().sqrt().item()
print(f"The prompt's logprobs are off by {error:.3f}, and rounding explains about 0.02")
sys.exit(int(error > 0.1))
