"""With this folder on PYTHONPATH, vLLM, torch and oneDNN use no more than VC_INSTRUCTIONS. See docs/development.md."""

import os
import re
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import stand_in

# For each level: oneDNN's name for it, and the flags that it hides.
LEVELS = {"avx2": ("AVX2", "avx512"), "avx512": ("AVX512_CORE", "avx512_(bf16|fp16)")}
LEVEL = os.environ.get("VC_INSTRUCTIONS", "avx2").lower()
HIDDEN = re.compile(f"{LEVELS[LEVEL][1]}|avx10|amx|.*vnni")

stand_in.announce(f"a CPU that is held to {LEVEL}")
os.environ |= {"ATEN_CPU_CAPABILITY": LEVEL, "ONEDNN_MAX_CPU_ISA": LEVELS[LEVEL][0]}


@stand_in.after_import("torch.cpu")
def mask_torch(module):
    real = module.get_capabilities
    module.get_capabilities = lambda: {name: not HIDDEN.match(name) and has for name, has in real().items()}


def read_masked(path, *arguments, read=Path.read_text, **options):
    text = read(path, *arguments, **options)
    if path != Path("/proc/cpuinfo"):
        return text
    return re.sub(r"\S+", lambda word: "" if HIDDEN.match(word[0]) else word[0], text)


# pytest loads the suite's modules itself, past any hook on their import.
Path.read_text = read_masked
