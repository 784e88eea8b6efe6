"""With this folder on PYTHONPATH, vLLM's Triton kernels and V2 runner work on CPU tensors. See docs/development.md."""

import os
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from stand_in import after_import, in_place_of

# The suite knows this for a rehearsal.
os.environ["TRITON_INTERPRET"] = "1"
GPU_BACKENDS = ("TRITON_ATTN", "ROCM_ATTN")

# It asks a GPU for its architecture as it is imported. ROCM_ATTN then takes its Triton path.
in_place_of(
    "vllm.platforms.rocm", on_gfx1x=lambda: False, use_rocm_custom_paged_attention=lambda *args, **kwargs: False
)


@after_import("vllm.triton_utils.importing")
def _(module):
    module.HAS_TRITON = True


@after_import("vllm.platforms.cpu")
def _(module):
    own_choice = module.CpuPlatform.get_attn_backend_cls

    def choose(cls, asked, *args, **kwargs):
        return asked.get_path() if asked and asked.name in GPU_BACKENDS else own_choice(asked, *args, **kwargs)

    module.CpuPlatform.get_attn_backend_cls = classmethod(choose)


@after_import("vllm.v1.attention.ops.triton_reshape_and_cache_flash")
def _(module):
    # It chooses its tile by this.
    module.torch.cuda.get_device_capability = lambda device=None: (9, 0)
