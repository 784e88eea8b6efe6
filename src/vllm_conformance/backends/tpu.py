"""Google TPU, through either tpu-inference (JAX) or vllm-torchtpu."""

from __future__ import annotations

import os
from pathlib import Path

from vllm_conformance.backends.declaration import Backend, Limits, Mode, Proof

COMPILED = Proof(any_of=("jax-model", "compiled-model"))


def chips() -> list[str]:
    """By their device files, as asking JAX would take the chips. Newer generations appear under VFIO."""
    files = [*Path("/dev").glob("accel[0-9]*")] or [*Path("/dev/vfio").glob("[0-9]*")]
    return sorted(file.name for file in files)


def stand_in() -> str:
    return "JAX's CPU backend in place of a TPU" if os.environ.get("JAX_PLATFORMS") == "cpu" else ""


TPU = Backend(
    name="tpu",
    platforms=(
        "tpu_inference.platforms.tpu_platform.TpuPlatform",
        "vllm_torchtpu.platforms.tpu_platform.TpuPlatform",
    ),
    modes=(Mode("compile", COMPILED, COMPILED, env={"SKIP_JAX_PRECOMPILE": "0"}),),
    default_mode="compile",
    # Under JAX, enforce_eager only postpones compilation: the same program would be its own baseline.
    baseline=None,
    dtypes=("bfloat16",),
    probes=("vllm_conformance.probes.xla:JaxXla", "vllm_conformance.probes.xla:TorchXla"),
    limits=Limits(
        lacks={
            "seeds": "the TPU plugins refuse a per-request seed",
            "torch-layers": "tpu-inference runs the model as one JAX program",
            "draft-model": "tpu-inference speculates with n-grams and drafting heads only",
            "compile-cache": "XLA keeps the compiled programs, in a cache that vLLM does not count",
        }
    ),
    device_ids=chips,
    stand_in=stand_in,
    packages=("vllm-tpu", "tpu-inference", "jax", "jaxlib", "libtpu", "torch-tpu"),
    setup_hint="On a TPU host, install vllm-tpu or vllm-torchtpu.",
)
