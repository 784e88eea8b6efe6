"""On the CPU, a plain request gets the adapter of its neighbour in the batch.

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
prompt = {"prompt_token_ids": [5, 6, 7, 8]}
[alone] = llm.generate([prompt], greedy)
beside, adapted = llm.generate([prompt, prompt], greedy, lora_request=[None, LoRARequest("a", 1, path)])
for name, output in (
    ("plain, alone", alone),
    ("plain, beside the adapter", beside),
    ("with the adapter", adapted),
):
    print(f"{name}: {output.outputs[0].token_ids}")
sys.exit(int(alone.outputs[0].token_ids != beside.outputs[0].token_ids))
