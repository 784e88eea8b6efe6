"""CUDA, ROCm and XPU, which share vLLM's GPU worker and so its modes."""

from __future__ import annotations

from dataclasses import replace

from vllm_conformance.backends.common import (
    ANY_GRAPH,
    COMPILED_PREFILL,
    GRAPHS,
    INDUCTOR,
    RAN_INDUCTOR,
    REPLAYED,
    REPLAYED_PIECES,
    SMALL_MEMORY_SHARE,
    TRITON,
    UNCOMPILED,
    VLLM_DYNAMO,
    module_needed,
)
from vllm_conformance.backends.declaration import (
    DTYPES,
    Backend,
    Fallback,
    Gap,
    Limits,
    Mode,
    Proof,
    Provision,
    Variant,
)

GRAPH_MODES = ("compile", "piecewise", "graphs")

# Capture sizes are left to vLLM: it derives them from max_num_seqs, and their spelling varies by version.
MODES = (
    # Triton goes unwatched here: under enforce_eager, vLLM does not warm its kernels up.
    Mode("eager", UNCOMPILED, UNCOMPILED, {"enforce_eager": True}),
    Mode("compile", COMPILED_PREFILL, REPLAYED, probes=(TRITON,)),
    Mode(
        "piecewise",
        COMPILED_PREFILL,
        REPLAYED_PIECES,
        {"compilation_config": {"cudagraph_mode": "PIECEWISE"}},
        probes=(TRITON,),
    ),
    Mode(
        "graphs",
        Proof(any_of=("python-layers", "whole-graph")),
        Proof(any_of=("whole-graph",), none_of=("python-layers",)),
        {"compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}},
        probes=(TRITON,),
    ),
    Mode(
        "stock",
        RAN_INDUCTOR,
        RAN_INDUCTOR,
        {"compilation_config": {"mode": 1, "cudagraph_mode": "NONE"}},
        probes=(TRITON,),
    ),
    # Not enforce_eager, so that vLLM still warms its kernels up.
    Mode(
        "regional",
        RAN_INDUCTOR,
        RAN_INDUCTOR,
        {"compilation_config": {"mode": 0, "cudagraph_mode": "NONE"}},
        regional="suite",
        probes=(TRITON,),
    ),
)

WITHOUT_COMPILER = "vLLM gives this architecture breakable graphs in place of compilation"
BREAKABLE = Mode("breakable-graphs", Proof(any_of=("python-layers", *ANY_GRAPH)), REPLAYED)
BY_DESIGN_UNCOMPILED = (
    Fallback("breakable-graphs", ("compile", "piecewise"), BREAKABLE, WITHOUT_COMPILER),
    Fallback("breakable-graphs", ("stock",), "eager", WITHOUT_COMPILER),
)

NO_FLOAT32_KERNEL = (
    Gap("vLLM's LoRA kernels take 16-bit floats only", capability="lora", dtype="float32"),
    Gap("vLLM's kernels for latent attention take 16-bit floats only", trait="mla", dtype="float32"),
    Gap("vLLM's kernels for gated-delta layers take 16-bit floats only", trait="gated-delta", dtype="float32"),
)

# The one attention backend that all three platforms have without a further package.
TRITON_ATTN = Variant("triton-attn", {"attention_backend": "TRITON_ATTN"}, not_for=("mla",))
# Here vLLM sizes the cache. A size in bytes turns off the extensible cache, which is its default from 0.35 on.
DEFAULT_CACHE = Variant("default-cache", SMALL_MEMORY_SHARE)
AITER, USE_AITER = module_needed("aiter", "AMD's AITER kernels"), {"VLLM_ROCM_USE_AITER": "1"}


def _aiter(attention: str, **scope: tuple[str, ...]) -> Variant:
    return Variant(
        attention.lower().replace("_", "-"),
        {"attention_backend": attention},
        USE_AITER,
        needs=(AITER,),
        dtypes=("bfloat16", "float16"),
        **scope,
    )


CUDA = Backend(
    name="cuda",
    platforms=("vllm.platforms.cuda.CudaPlatformBase",),
    modes=MODES,
    default_mode="compile",
    baseline="eager",
    dtypes=DTYPES,
    probes=(VLLM_DYNAMO, INDUCTOR, GRAPHS),
    fallbacks=(
        Fallback(
            "encoder-decoder",
            ("compile", "piecewise"),
            "graphs",
            "vLLM runs encoder inputs uncompiled, and replays only whole decode graphs for these models",
        ),
        *BY_DESIGN_UNCOMPILED,
    ),
    limits=Limits(gaps=NO_FLOAT32_KERNEL),
    engine_args=SMALL_MEMORY_SHARE,
    # Or Triton's float32 attention computes in TF32.
    float32_env={"TRITON_F32_DEFAULT": "ieee"},
    device_type="cuda",
    device_env="CUDA_VISIBLE_DEVICES",
    packages=("triton", "flashinfer-python"),
    variants=(TRITON_ATTN, DEFAULT_CACHE),
    setup_hint="Install vLLM's CUDA build on a host where `nvidia-smi` lists a GPU.",
)

ROCM = replace(
    CUDA,
    name="rocm",
    platforms=("vllm.platforms.rocm.RocmPlatform",),
    fallbacks=(
        Fallback(
            "encoder-decoder",
            (*GRAPH_MODES, "stock"),
            "eager",
            "vLLM sets enforce_eager for encoder-decoder models on ROCm",
        ),
        *BY_DESIGN_UNCOMPILED,
    ),
    # Except on gfx950, vLLM has no other kernel for sparse attention.
    provisions=(Provision("sparse", USE_AITER, needs=(AITER,)),),
    device_env="HIP_VISIBLE_DEVICES",
    device_env_aliases=("CUDA_VISIBLE_DEVICES",),
    packages=("triton", "amdsmi", "amd-aiter"),
    # Left alone, vLLM takes ROCM_ATTN, and TRITON_MLA for latent attention.
    variants=(
        *CUDA.variants,
        _aiter("ROCM_AITER_FA", not_for=("mla",)),
        _aiter("ROCM_AITER_UNIFIED_ATTN", not_for=("mla",)),
        _aiter("ROCM_AITER_MLA", models=("deepseek_v2",)),
        _aiter("ROCM_AITER_TRITON_MLA", models=("deepseek_v2",)),
    ),
    setup_hint="Install vLLM's ROCm build and amdsmi on a host where `amd-smi list` shows a GPU.",
)

XPU = replace(
    CUDA,
    name="xpu",
    platforms=("vllm.platforms.xpu.XPUPlatform", "vllm.platforms.xpu.XPUPlatformBase"),
    # Up to vLLM 0.30, XPU captures no graph unless this is set.
    modes=tuple(
        replace(mode, env={"VLLM_XPU_ENABLE_XPU_GRAPH": "1"}) if mode.name in GRAPH_MODES else mode for mode in MODES
    ),
    variants=(TRITON_ATTN,),
    device_type="xpu",
    device_env="ZE_AFFINITY_MASK",
    packages=("triton-xpu", "vllm-xpu-kernels"),
    setup_hint="Install vLLM's XPU build on a host where `torch.xpu.is_available()` is true.",
)
