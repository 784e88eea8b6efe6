"""With zentorch, an engine boots and its first request crashes.

`float16` shows that on a CPU without AVX512-FP16. `one-expert` shows it in float32, where one expert gets all tokens.
Needs only vLLM and zentorch. Exits 1 when the fault shows.
"""

import os
import sys
import tempfile

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_ENABLE_V1_MULTIPROCESSING="0")

import transformers
from vllm import LLM, SamplingParams

SIZES = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
CASES = {
    "float16": ("float16", transformers.LlamaConfig(**SIZES, **HEADS)),
    "one-expert": ("float32", transformers.MixtralConfig(**SIZES, **HEADS, num_experts_per_tok=1)),
}

folder, (dtype, config) = tempfile.mkdtemp(), CASES[sys.argv[1]]
transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
small = {"skip_tokenizer_init": True, "max_model_len": 128, "kv_cache_memory_bytes": 2**27}
llm = LLM(folder, dtype=dtype, enforce_eager=True, **small)
llm.generate({"prompt_token_ids": [5, 6, 7]}, SamplingParams(max_tokens=4))
