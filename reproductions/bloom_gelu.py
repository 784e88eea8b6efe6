"""vLLM's Bloom uses the exact GELU, and Transformers' the tanh form. With the argument `exact`, both agree.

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
config = transformers.BloomConfig(vocab_size=512, hidden_size=128, n_layer=2, n_head=2, initializer_range=0.1)
model = transformers.BloomForCausalLM(config)
model.save_pretrained(folder)
small = {"skip_tokenizer_init": True, "max_model_len": 512, "kv_cache_memory_bytes": 2**27}

if sys.argv[1:] == ["exact"]:
    for block in model.transformer.h:
        block.mlp.gelu_impl = torch.nn.GELU()
llm = LLM(folder, dtype="float32", enforce_eager=True, **small)
tokens = list(range(10, 40))
[output] = llm.generate({"prompt_token_ids": tokens}, SamplingParams(max_tokens=1, prompt_logprobs=0))
served = torch.tensor([row[token].logprob for row, token in zip(output.prompt_logprobs[1:], tokens[1:], strict=True)])
with torch.no_grad():
    expected = model.eval()(torch.tensor([tokens])).logits[0].log_softmax(-1)[range(29), tokens[1:]]
error = (served - expected).square().mean().sqrt()
print(f"RMS logprob error against Transformers, in fp32: {error:.2g}")
sys.exit(int(error > 3e-5))
