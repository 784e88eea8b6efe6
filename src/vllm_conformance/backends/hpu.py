"""Intel Gaudi, through vllm-gaudi."""

from __future__ import annotations

import os
from importlib import metadata
from pathlib import Path

from vllm_conformance.backends.common import ANY_GRAPH, DYNAMO, REPLAYED
from vllm_conformance.backends.declaration import Backend, Gap, Limits, Mode, Need, Proof, Provision

# The plugin overwrites vLLM's compilation mode, so the environment and enforce_eager are the real switches.
EAGER_BRIDGE = {"PT_HPU_LAZY_MODE": "0", "VLLM_SKIP_WARMUP": "false"}
LAZY_BRIDGE = {"PT_HPU_LAZY_MODE": "1", "VLLM_SKIP_WARMUP": "false"}
NO_WARMUP = "vllm-gaudi warms up no bucket under enforce_eager"

HPU_GRAPHS = "vllm_conformance.probes.habana:HpuGraphs"

EAGER = Proof(any_of=("python-layers",), none_of=("hpu-lazy",))
COMPILED = Proof(any_of=("dynamo",), none_of=("python-layers", "hpu-lazy"))
LAZY = Proof(any_of=("hpu-lazy",), none_of=ANY_GRAPH)

# The bridge knows the fork by this mark in its version, and refuses lazy mode on any other torch.
INTELS_TORCH = Need("Intel's fork of torch", lambda: "+git" in metadata.version("torch"))
ACCELERATORS, OPEN_TO_US = Path("/sys/class/accel"), Path("/dev/accel")


def module_ids() -> list[str]:
    """A card's module id is its slot, which need not be its index; a container shows all cards and opens some."""
    files = ACCELERATORS.glob("accel[0-9]*/device/module_id")
    ours = (file for file in files if (OPEN_TO_US / file.parents[1].name).exists())
    return sorted((file.read_text().strip() for file in ours), key=int)


def stand_in() -> str:
    return "vllm-gaudi's fake device" if os.environ.get("VLLM_USE_FAKE_HPU", "0") != "0" else ""


HPU = Backend(
    name="hpu",
    platforms=("vllm_gaudi.platform.HpuPlatform",),
    # Dynamo is a probe of some modes only, because the lazy bridge disables it.
    modes=(
        Mode("eager", EAGER, EAGER, {"enforce_eager": True}, EAGER_BRIDGE, no_warmup=NO_WARMUP),
        Mode(
            "regional",
            COMPILED,
            COMPILED,
            env=EAGER_BRIDGE | {"VLLM_T_COMPILE_REGIONAL_COMPILATION": "true"},
            regional="backend",
            probes=(DYNAMO,),
        ),
        Mode(
            "compile",
            COMPILED,
            COMPILED,
            env=EAGER_BRIDGE | {"VLLM_T_COMPILE_REGIONAL_COMPILATION": "false"},
            probes=(DYNAMO,),
        ),
        Mode(
            "lazy",
            LAZY,
            LAZY,
            {"enforce_eager": True},
            LAZY_BRIDGE,
            probes=(HPU_GRAPHS,),
            needs=(INTELS_TORCH,),
            no_warmup=NO_WARMUP,
        ),
        Mode(
            "lazy-graphs",
            REPLAYED,
            REPLAYED,
            # A prefill bypasses HPU graphs once its padded query and context exceed this many tokens.
            {"compilation_config": {"max_cudagraph_capture_size": 1024}},
            LAZY_BRIDGE,
            probes=(HPU_GRAPHS,),
            needs=(INTELS_TORCH,),
        ),
    ),
    default_mode="regional",
    baseline="eager",
    dtypes=("bfloat16",),
    probes=("vllm_conformance.probes.habana:Recipes", "vllm_conformance.probes.habana:Buckets"),
    limits=Limits(
        lacks={
            "draft-model": "vllm-gaudi speculates with n-grams and EAGLE only",
            "pipeline-parallel": "vllm-gaudi lists pipelines as planned, and its runner passes nothing between stages",
            "context-parallel": "vllm-gaudi's runner keeps a request's whole context on each rank",
            "fp8-kv-cache": "vllm-gaudi's only quantised KV cache is fp8_inc",
        },
        gaps=(
            Gap("vllm-gaudi serves no encoder-decoder model", trait="encoder-decoder"),
            Gap("ALiBi needs contiguous paging, which rules it out", trait="alibi", capability="prefix-caching"),
        ),
        warmup_counts_tokens_up=True,
    ),
    provisions=(
        Provision("alibi", env={"VLLM_PROMPT_USE_FUSEDSDPA": "false", "VLLM_CONTIGUOUS_PA": "true"}),
        # The plugin's own chunk, for a model that names none.
        Provision("recurrent", budget_multiple=128),
    ),
    # The worker ignores kv_cache_memory_bytes, and a decode bucket may span the whole cache.
    engine_args={"num_gpu_blocks_override": 512},
    device_type="hpu",
    device_env="HABANA_VISIBLE_MODULES",
    device_ids=module_ids,
    stand_in=stand_in,
    packages=("habana-torch-plugin",),
    setup_hint="In Intel's Gaudi image, install vllm-gaudi and the vLLM commit that it names.",
)
