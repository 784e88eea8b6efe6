"""DeepSeek-V2 is wrong on the CPU with custom ops. With the argument -rotary_embedding it is right.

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
config = transformers.DeepseekV2Config(
    vocab_size=512,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=2,
    first_k_dense_replace=2,
    num_attention_heads=2,
    num_key_value_heads=2,
    q_lora_rank=128,
    num_experts_per_tok=2,
    initializer_range=0.1,
)
model = transformers.DeepseekV2ForCausalLM(config)
model.save_pretrained(folder)
small = {"skip_tokenizer_init": True, "max_model_len": 512, "kv_cache_memory_bytes": 2**27}

ops = {"custom_ops": ["all", *sys.argv[1:]]}
llm = LLM(folder, dtype="float32", enforce_eager=True, compilation_config=ops, **small)
tokens = list(range(10, 40))
[output] = llm.generate({"prompt_token_ids": tokens}, SamplingParams(max_tokens=1, prompt_logprobs=0))
served = torch.tensor([row[token].logprob for row, token in zip(output.prompt_logprobs[1:], tokens[1:], strict=True)])
with torch.no_grad():
    expected = model.eval()(torch.tensor([tokens])).logits[0].log_softmax(-1)[range(29), tokens[1:]]
error = (served - expected).square().mean().sqrt()
print(f"RMS logprob error against Transformers, in fp32: {error:.2g}")
sys.exit(int(error > 3e-5))
