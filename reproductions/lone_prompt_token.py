"""Qwen3.5 crashes on a step that holds one token of a prompt and nothing else. A prompt of two tokens is fine.

Needs only vLLM and Transformers, on a CPU with AVX512-BF16. Exits 1 when the fault shows.
"""

import os
import tempfile

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_ENABLE_V1_MULTIPROCESSING="0")

import transformers
from vllm import LLM, SamplingParams

config = transformers.AutoConfig.for_model(
    "qwen3_5_text",
    vocab_size=512,
    hidden_size=128,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=2,
    head_dim=64,
    layer_types=["linear_attention", "full_attention"],
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    rope_parameters={"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.5},
)
with tempfile.TemporaryDirectory() as folder:
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    llm = LLM(
        folder,
        dtype="bfloat16",
        enforce_eager=True,
        skip_tokenizer_init=True,
        max_model_len=512,
        kv_cache_memory_bytes=2**27,
    )

for prompt in ([3, 4], [3]):
    [output] = llm.generate({"prompt_token_ids": prompt}, SamplingParams(max_tokens=2))
    print(f"The prompt {prompt} gave {output.outputs[0].token_ids}", flush=True)
