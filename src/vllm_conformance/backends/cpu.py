"""vLLM's CPU platform."""

from __future__ import annotations

from collections.abc import Collection

from vllm_conformance.backends.common import DYNAMO, INDUCTOR, RAN_INDUCTOR, TRITON, UNCOMPILED
from vllm_conformance.backends.declaration import Backend, Gap, Limits, Mode
from vllm_conformance.core.cpu import cpu_flags


def _quantizations_lacked(flags: Collection[str]) -> dict[str, str]:
    """vLLM accepts these on any x86 processor, and then calls an operator that was not built for it."""
    lacked = {}
    if "avx2" in flags and "avx512f" not in flags:
        lacked = dict.fromkeys(("pack-quantized", "gptq", "awq"), "vLLM's 4-bit CPU kernel needs AVX-512")
    return lacked if "amx_tile" in flags else lacked | {"fp8": "vLLM's CPU kernels for it need AMX"}


CPU = Backend(
    name="cpu",
    platforms=("vllm.platforms.cpu.CpuPlatform",),
    modes=(
        Mode("eager", UNCOMPILED, UNCOMPILED, {"enforce_eager": True}),
        # Only these two watch Triton: under enforce_eager, vLLM does not warm its kernels up.
        Mode("compile", RAN_INDUCTOR, RAN_INDUCTOR, probes=(TRITON,)),
        Mode("stock", RAN_INDUCTOR, RAN_INDUCTOR, {"compilation_config": {"mode": 1}}, probes=(TRITON,)),
        Mode("regional", RAN_INDUCTOR, RAN_INDUCTOR, {"enforce_eager": True}, regional="suite"),
    ),
    default_mode="compile",
    baseline="eager",
    dtypes=("bfloat16", "float16", "float32"),
    probes=(DYNAMO, INDUCTOR),
    limits=Limits(
        head_sizes=(32, 64, 80, 96, 112, 128, 160, 192, 224, 256, 512, 576),
        lacks={
            "context-parallel": "vLLM's CPU attention does not return what the ranks' parts are joined by",
            "sleep": "vLLM's CPU worker has no device memory to give back",
            **({} if "avx512f" in cpu_flags() else {"fp8-kv-cache": "vLLM's CPU kernels for it need AVX-512"}),
        },
        gaps=(
            Gap("vLLM's CPU platform has no kernel for it", trait="sparse"),
            Gap(
                "vLLM's CPU kernel needs a head size that 32 divides",
                trait="unaligned-heads",
                capability="fp8-kv-cache",
            ),
            *(
                Gap("vLLM's CPU kernel for it takes only bfloat16", trait="gated-delta", dtype=dtype)
                for dtype in ("float16", "float32")
            ),
        ),
        quantizations_lacked=_quantizations_lacked(cpu_flags()),
    ),
    env={
        # Ranks and workers share the host's cores, so none may claim some for itself.
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        # They share its memory too. Unless this is set, vLLM wants a NUMA node for each replica; 1 would bind cores.
        "VLLM_CPU_SIM_MULTI_NUMA": "0",
        "VC_REUSE_GRAPHS": "1",
    },
    device_type="cpu",
    forkable=True,
    # As they do for 4-bit weights with AMX or zentorch, unless VLLM_CPU_INT4_W4A8=0.
    may_round_inputs=True,
    setup_hint="Install a CPU build of vLLM; in a checkout, `tox -e smoke` does.",
)
