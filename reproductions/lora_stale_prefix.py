"""After an adapter is replaced with load_inplace, the prefix cache still serves the old one's blocks.

Needs only vLLM. Exits 1 when the fault shows.
"""

import json
import os
import sys
import tempfile

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_ENABLE_V1_MULTIPROCESSING="0")

import torch
import transformers
from safetensors.torch import save_file
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

torch.manual_seed(0)
folder = tempfile.mkdtemp()
config = transformers.LlamaConfig(
    vocab_size=512,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=2,
    initializer_range=0.1,
)
transformers.LlamaForCausalLM(config).save_pretrained(folder)
small = {"skip_tokenizer_init": True, "max_model_len": 512, "kv_cache_memory_bytes": 2**27}


def write_adapter(path):
    name = "base_model.model.model.layers.0.self_attn.v_proj"
    factors = {
        f"{name}.lora_A.weight": torch.randn(8, 128) / 4,
        f"{name}.lora_B.weight": torch.randn(128, 8) / 4,
    }
    save_file(factors, f"{path}/adapter_model.safetensors")
    with open(f"{path}/adapter_config.json", "w") as file:
        json.dump({"r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}, file)


path = tempfile.mkdtemp()
write_adapter(path)
llm = LLM(folder, dtype="bfloat16", enforce_eager=True, enable_lora=True, max_loras=1, **small)
greedy = SamplingParams(max_tokens=6, temperature=0)
prompt = {"prompt_token_ids": list(range(10, 150))}
llm.generate(prompt, greedy, lora_request=LoRARequest("a", 1, path))
write_adapter(path)
replaced = LoRARequest("a", 1, path, load_inplace=True)
[cached] = llm.generate(prompt, greedy, lora_request=replaced)
llm.reset_prefix_cache()
[fresh] = llm.generate(prompt, greedy, lora_request=replaced)
print(f"with {cached.num_cached_tokens} cached tokens: {cached.outputs[0].token_ids}")
print(f"with an empty cache: {fresh.outputs[0].token_ids}")
sys.exit(int(cached.outputs[0].token_ids != fresh.outputs[0].token_ids))
