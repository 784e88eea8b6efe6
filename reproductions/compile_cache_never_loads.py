"""On the CPU, the compiled model is saved at every boot and never loaded.

Needs only vLLM. Exits 1 when the fault shows.
"""

import os
import subprocess
import sys
import tempfile

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_ENABLE_V1_MULTIPROCESSING="0")

import transformers

BOOT = """
import sys, vllm
from vllm.compilation.counter import compilation_counter as counter
vllm.LLM(sys.argv[1], skip_tokenizer_init=True, max_model_len=512, kv_cache_memory_bytes=2**27)
print(f"saved {counter.num_aot_artifacts_saved}, loaded {counter.num_aot_artifacts_loaded}")
sys.exit(int(not counter.num_aot_artifacts_loaded))
"""

config = transformers.LlamaConfig(
    vocab_size=512, hidden_size=128, intermediate_size=256, num_hidden_layers=1, num_attention_heads=2
)
with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as cache:
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    os.environ["VLLM_CACHE_ROOT"] = cache
    first, second = (subprocess.run([sys.executable, "-c", BOOT, folder], check=False) for _ in range(2))
sys.exit(second.returncode)
