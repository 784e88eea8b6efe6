"""A Mamba-1 model boots on the CPU, then crashes on its first prompt for want of a kernel.

With AVX512-BF16 it crashes sooner, on a convolution weight that the CPU backend has packed into two dimensions.

Needs only vLLM and Transformers. Exits 1 when the fault shows.
"""

import os
import sys
import tempfile

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_ENABLE_V1_MULTIPROCESSING="0")

import transformers
from vllm import LLM, SamplingParams

config = transformers.JambaConfig(
    vocab_size=512,
    hidden_size=128,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=2,
    attn_layer_period=2,
    attn_layer_offset=1,
    num_experts=1,
)
with tempfile.TemporaryDirectory() as folder:
    transformers.JambaForCausalLM(config).save_pretrained(folder)
    llm = LLM(folder, enforce_eager=True, skip_tokenizer_init=True, max_model_len=512, kv_cache_memory_bytes=2**27)

try:
    [output] = llm.generate({"prompt_token_ids": [3, 4, 5]}, SamplingParams(max_tokens=2))
except (AttributeError, IndexError) as error:
    print(f"The engine booted, and then raised {error!r}")
    sys.exit(1)
print(f"The engine gave {output.outputs[0].token_ids}")
