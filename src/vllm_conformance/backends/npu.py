"""Huawei Ascend, through vllm-ascend."""

from __future__ import annotations

from vllm_conformance.backends.common import (
    COMPILED_PREFILL,
    GRAPHS,
    REPLAYED,
    REPLAYED_PIECES,
    SMALL_MEMORY_SHARE,
    TRITON,
    UNCOMPILED,
    VLLM_DYNAMO,
)
from vllm_conformance.backends.declaration import Backend, Mode

NPU = Backend(
    name="npu",
    platforms=("vllm_ascend.platform.NPUPlatform",),
    # The plugin compiles only together with ACL graphs, and never with Inductor.
    modes=(
        Mode("eager", UNCOMPILED, UNCOMPILED, {"enforce_eager": True}),
        Mode("compile", COMPILED_PREFILL, REPLAYED, probes=(TRITON,)),
        Mode(
            "piecewise",
            COMPILED_PREFILL,
            REPLAYED_PIECES,
            {"compilation_config": {"cudagraph_mode": "PIECEWISE"}},
            probes=(TRITON,),
        ),
        # The only one of these that passes through the npugraph_ex compiler.
        Mode(
            "full-decode",
            COMPILED_PREFILL,
            REPLAYED,
            {"compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"}},
            probes=(TRITON,),
        ),
    ),
    default_mode="compile",
    baseline="eager",
    dtypes=("bfloat16", "float16"),
    probes=(VLLM_DYNAMO, GRAPHS),
    engine_args=SMALL_MEMORY_SHARE,
    device_type="npu",
    device_env="ASCEND_RT_VISIBLE_DEVICES",
    packages=("torch-npu", "triton-ascend"),
    setup_hint="On an Ascend host with CANN's environment loaded, install vllm-ascend and its vLLM.",
)
