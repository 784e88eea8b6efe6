"""In float16, GLM-4 MoE's expert layers give their output divided by `routed_scaling_factor`.

Needs only vLLM. Exits 1 when the fault shows. With the argument `bfloat16`, both agree.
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
sizes = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128}
sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
# Every token takes every expert, so no rounding can change a route. The factor is GLM-4.5's.
experts = {"n_routed_experts": 4, "num_experts_per_tok": 4, "routed_scaling_factor": 2.5}
config = transformers.Glm4MoeConfig(initializer_range=0.15, **sizes, **experts)
model = transformers.Glm4MoeForCausalLM(config).eval()
model.save_pretrained(folder)

dtype = sys.argv[1] if sys.argv[1:] else "float16"
small = {"skip_tokenizer_init": True, "max_model_len": 512, "kv_cache_memory_bytes": 2**27}
llm = LLM(folder, dtype=dtype, enforce_eager=True, **small)
tokens = list(range(10, 110))
[output] = llm.generate({"prompt_token_ids": tokens}, SamplingParams(max_tokens=1, prompt_logprobs=0))
served = torch.tensor([row[token].logprob for row, token in zip(output.prompt_logprobs[1:], tokens[1:], strict=True)])
with torch.no_grad():
    expected = model(torch.tensor([tokens])).logits[0].log_softmax(-1)[range(99), tokens[1:]]
error = (served - expected).square().mean().sqrt()
print(f"RMS logprob error against Transformers, in {dtype}: {error:.2g}")
sys.exit(int(error > 0.2))
