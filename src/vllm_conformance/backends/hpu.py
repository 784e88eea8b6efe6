"""Intel Gaudi, through vllm-gaudi."""

from __future__ import annotations

from vllm_conformance.backends.common import ANY_GRAPH, DYNAMO, REPLAYED
from vllm_conformance.backends.declaration import Backend, Limits, Mode, Proof

# The plugin overwrites vLLM's compilation mode, so the environment and enforce_eager are the real switches.
EAGER_BRIDGE = {"PT_HPU_LAZY_MODE": "0", "VLLM_SKIP_WARMUP": "false"}
LAZY_BRIDGE = {"PT_HPU_LAZY_MODE": "1", "VLLM_SKIP_WARMUP": "false"}
NO_WARMUP = "vllm-gaudi warms up no bucket under enforce_eager"

HPU_GRAPHS = "vllm_conformance.probes.habana:HpuGraphs"

EAGER = Proof(any_of=("python-layers",), none_of=("hpu-lazy",))
COMPILED = Proof(any_of=("dynamo",), none_of=("python-layers", "hpu-lazy"))
LAZY = Proof(any_of=("hpu-lazy",), none_of=ANY_GRAPH)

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
        ),
    ),
    default_mode="regional",
    baseline="eager",
    dtypes=("bfloat16",),
    probes=("vllm_conformance.probes.habana:Recipes", "vllm_conformance.probes.habana:Buckets"),
    limits=Limits(
        lacks={
            "draft-model": "vllm-gaudi speculates with n-grams and EAGLE only",
            "fp8-kv-cache": "vllm-gaudi's only quantised KV cache is fp8_inc",
        }
    ),
    # The worker ignores kv_cache_memory_bytes, and a decode bucket may span the whole cache.
    engine_args={"num_gpu_blocks_override": 512},
    device_type="hpu",
    device_env="HABANA_VISIBLE_MODULES",
    packages=("habana-torch-plugin",),
    setup_hint="In Intel's Gaudi image, install vllm-gaudi and the vLLM commit that it names.",
)
