"""vLLM's CPU platform."""

from __future__ import annotations

from vllm_conformance.backends.declaration import Backend, Limits, Mode, Proof

UNCOMPILED = Proof(any_of=("python-layers",))
INDUCTOR = Proof(any_of=("inductor",), none_of=("python-layers",))

CPU = Backend(
    name="cpu",
    platforms=("vllm.platforms.cpu.CpuPlatform",),
    modes=(
        Mode("eager", UNCOMPILED, UNCOMPILED, {"enforce_eager": True}),
        Mode("compile", INDUCTOR, INDUCTOR),
        Mode("stock", INDUCTOR, INDUCTOR, {"compilation_config": {"mode": 1}}),
        Mode("regional", INDUCTOR, INDUCTOR, {"enforce_eager": True}, regional="suite"),
    ),
    default_mode="compile",
    baseline="eager",
    dtypes=("bfloat16", "float16", "float32"),
    probes=("vllm_conformance.probes.dynamo:Dynamo", "vllm_conformance.probes.inductor:Inductor"),
    limits=Limits(head_sizes=(32, 64, 80, 96, 112, 128, 160, 192, 224, 256, 512, 576)),
    # Ranks and workers share the host's cores, so none may claim some for itself.
    env={"VLLM_CPU_OMP_THREADS_BIND": "nobind"},
    device_type="cpu",
    forkable=True,
    setup_hint="Install a CPU build of vLLM; in a checkout, `tox -e smoke` does.",
)
