"""Architectures that vLLM lists, and that end in an unplanned exception on the CPU. Give one's name as the argument.

Needs only vLLM. Exits 1 when the fault shows.
"""

import os
import sys
import tempfile

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_ENABLE_V1_MULTIPROCESSING="0")

import transformers
from vllm import LLM, SamplingParams

TOKENS = {"vocab_size": 512, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SMALL = {
    "hidden_size": 256,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
EXPERTS = {"num_experts": 8, "moe_intermediate_size": 64}
CONFIGS = {
    "dbrx": {
        "d_model": 128,
        "n_heads": 2,
        "n_layers": 1,
        "attn_config": {"clip_qkv": 8.0, "rope_theta": 10000.0},
        "ffn_config": {"ffn_hidden_size": 128},
    },
    "kimi_linear": SMALL | EXPERTS | {"num_hidden_layers": 5},
    "laguna": SMALL | EXPERTS,
    "minimax_m2": SMALL
    | {"num_local_experts": 8, "scoring_func": "sigmoid", "use_routing_bias": True, "rotary_dim": 128},
    "olmo_hybrid": SMALL,
}
[model_type] = sys.argv[1:]
config = transformers.AutoConfig.for_model(model_type, **TOKENS, **CONFIGS[model_type])
with tempfile.TemporaryDirectory() as folder:
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    llm = LLM(folder, enforce_eager=True, skip_tokenizer_init=True, max_model_len=512, kv_cache_memory_bytes=2**28)
[output] = llm.generate({"prompt_token_ids": [3, 4, 5]}, SamplingParams(max_tokens=2))
print(f"The engine gave {output.outputs[0].token_ids}")
