"""vLLM accepts a key of a model's configuration and computes something else than Transformers does.

Usage: setting_ignored.py MODEL_TYPE JSON, such as: gpt2 '{"scale_attn_weights": false}'. With '{}' both agree.
Needs only vLLM. Exits 1 when the fault shows.
"""

import json
import os
import sys
import tempfile

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_ENABLE_V1_MULTIPROCESSING="0")

import torch
import transformers
from vllm import LLM, SamplingParams

torch.manual_seed(0)
folder = tempfile.mkdtemp()
sizes = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "pad_token_id": 0}
sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.15}
config = transformers.AutoConfig.for_model(sys.argv[1], **sizes | json.loads(sys.argv[2]))
model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
model.save_pretrained(folder)

small = {"skip_tokenizer_init": True, "max_model_len": 512, "kv_cache_memory_bytes": 2**27}
llm = LLM(folder, dtype="float32", enforce_eager=True, **small)
tokens = list(range(10, 110))
[output] = llm.generate({"prompt_token_ids": tokens}, SamplingParams(max_tokens=1, prompt_logprobs=0))
served = torch.tensor([row[token].logprob for row, token in zip(output.prompt_logprobs[1:], tokens[1:], strict=True)])
with torch.no_grad():
    expected = model(torch.tensor([tokens])).logits[0].log_softmax(-1)[range(99), tokens[1:]]
error = (served - expected).square().mean().sqrt()
print(f"RMS logprob error against Transformers, in fp32: {error:.2g}")
sys.exit(int(error > 1e-2))
