"""On a CPU without Triton, a mixture of experts with enable_lora raises AttributeError. No adapter is needed.

Needs only vLLM. Exits 1 when the fault shows. With --compile-layers it is an UnboundLocalError in Dynamo's bytecode.
With --no-lora the same model runs, compiled or not.
"""

import os
import sys
import tempfile

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_ENABLE_V1_MULTIPROCESSING="0")

import torch
import transformers
from vllm import LLM, SamplingParams


def compile_layers(model):
    for index, layer in enumerate(model.model.layers):
        model.model.layers[index] = torch.compile(layer)


torch.manual_seed(0)
folder = tempfile.mkdtemp()
config = transformers.MixtralConfig(
    vocab_size=512,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=2,
    num_local_experts=4,
)
transformers.MixtralForCausalLM(config).save_pretrained(folder)
small = {"skip_tokenizer_init": True, "max_model_len": 512, "kv_cache_memory_bytes": 2**27}

llm = LLM(folder, dtype="bfloat16", enforce_eager=True, enable_lora="--no-lora" not in sys.argv, **small)
if "--compile-layers" in sys.argv:
    llm.apply_model(compile_layers)
outputs = llm.generate({"prompt_token_ids": [5, 6, 7]}, SamplingParams(max_tokens=4, temperature=0))
print(f"tokens: {outputs[0].outputs[0].token_ids}")
