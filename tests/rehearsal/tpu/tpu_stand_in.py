"""Answers for the chip wherever tpu-inference would ask one, or its cloud's metadata server."""

import os

import stand_in
from stand_in import after_import

# With these, neither JAX nor the plugin has anything to ask the metadata server.
SETTINGS = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v6e-1",
    "TPU_NAME": "rehearsal",
    "TPU_WORKER_ID": "0",
}
USED_AND_TOTAL_BYTES = (0, 2**30)
ATTENTION = "tpu_inference.kernels.ragged_paged_attention.v3"


def platform():
    """vLLM would choose it by finding libtpu."""
    return "tpu_inference.platforms.tpu_platform.TpuPlatform"


def install():
    os.environ.update(SETTINGS)
    # An array on JAX's CPU backend may share the host's buffer, which the runner refills for the next step.
    os.environ["JAX_CPU_ENABLE_ASYNC_DISPATCH"] = "0"
    stand_in.stay_on_loopback()
    stand_in.hide_cpu_kernels()
    stand_in.announce("JAX's CPU backend, and plain JAX for the attention and expert kernels, in place of a TPU")
    # Its front page imports kernels for GPUs too.
    stand_in.in_place_of("tokamax")

    @after_import("tpu_inference.tpu_info")
    def _(module):
        module.get_tpu_metadata = lambda key="": None
        module.get_num_chips = lambda: 1

    @after_import("tpu_inference.utils")
    def _(module):
        import tpu_kernels

        module._local_memory_stats = lambda device: USED_AND_TOTAL_BYTES
        module.make_optimized_mesh = tpu_kernels.plain_mesh

    @after_import("tpu_inference.models.common.compiler_options")
    def _(module):
        # XLA's CPU backend refuses an option that only the TPU's has.
        module.get_step_fn_compiler_options = module.get_sampling_compiler_options = dict

    @after_import(f"{ATTENTION}.kernel")
    def _(module):
        import tpu_kernels

        module.ragged_paged_attention = tpu_kernels.paged_attention(module.merge_kv, padded_to=128)

    @after_import(f"{ATTENTION}.kernel_hd64")
    def _(module):
        import tpu_kernels

        module.ragged_paged_attention_hd64 = tpu_kernels.paged_attention(module.merge_kv, padded_to=64)

    @after_import("tokamax._src.ops.experimental.gmm_v2.gmm_v2")
    def _(module):
        import tpu_kernels

        module.gmm_v2 = tpu_kernels.grouped_matmul
