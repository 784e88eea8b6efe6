"""vLLM's CPU platform."""

from __future__ import annotations

from vllm_conformance.backends.common import DYNAMO, INDUCTOR, RAN_INDUCTOR, TRITON, UNCOMPILED
from vllm_conformance.backends.declaration import Backend, Limits, Mode
from vllm_conformance.core.cpu import cpu_flags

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
        lacks={} if "avx512f" in cpu_flags() else {"fp8-kv-cache": "vLLM's CPU kernels for it need AVX-512"},
    ),
    env={
        # Ranks and workers share the host's cores, so none may claim some for itself.
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VC_REUSE_GRAPHS": "1",
    },
    device_type="cpu",
    forkable=True,
    setup_hint="Install a CPU build of vLLM; in a checkout, `tox -e smoke` does.",
)
