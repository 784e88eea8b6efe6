"""CUDA, ROCm and XPU, which share vLLM's GPU worker and so its modes."""

from __future__ import annotations

from dataclasses import replace

from vllm_conformance.backends.common import (
    COMPILED_PREFILL,
    GRAPHS,
    INDUCTOR,
    RAN_INDUCTOR,
    REPLAYED,
    REPLAYED_PIECES,
    TRITON,
    UNCOMPILED,
    VLLM_DYNAMO,
)
from vllm_conformance.backends.declaration import DTYPES, Backend, Fallback, Mode, Proof, Variant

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

CUDA = Backend(
    name="cuda",
    # CudaPlatform is an alias of one of two subclasses, and so never appears in an MRO.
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
    ),
    # vLLM demands this share of the device free at boot, even though the suite fixes the cache's size.
    engine_args={"gpu_memory_utilization": 0.1},
    # Or Triton's float32 attention computes in TF32.
    env={"TRITON_F32_DEFAULT": "ieee"},
    device_type="cuda",
    device_env="CUDA_VISIBLE_DEVICES",
    packages=("triton", "flashinfer-python"),
    # The one attention backend that all three platforms have without a further package.
    variants=(Variant("triton-attn", {"attention_backend": "TRITON_ATTN"}, not_for=("mla",)),),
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
    ),
    device_env="HIP_VISIBLE_DEVICES",
    device_env_aliases=("CUDA_VISIBLE_DEVICES",),
    packages=("triton", "amdsmi", "amd-aiter"),
    setup_hint="Install vLLM's ROCm build and amdsmi on a host where `amd-smi list` shows a GPU.",
)

XPU = replace(
    CUDA,
    name="xpu",
    platforms=("vllm.platforms.xpu.XPUPlatform",),
    # Up to vLLM 0.30, XPU captures no graph unless this is set.
    modes=tuple(
        replace(mode, env={"VLLM_XPU_ENABLE_XPU_GRAPH": "1"}) if mode.name in GRAPH_MODES else mode for mode in MODES
    ),
    device_type="xpu",
    device_env="ZE_AFFINITY_MASK",
    packages=("triton-xpu", "vllm-xpu-kernels"),
    setup_hint="Install vLLM's XPU build on a host where `torch.xpu.is_available()` is true.",
)
