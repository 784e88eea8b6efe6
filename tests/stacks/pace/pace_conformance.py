from vllm_conformance.backends.cpu import CPU

PACE = CPU.extended(
    "pace",
    platforms=("pace_vllm.platform.PacePlatform",),
    libraries=("pace_vllm",),
    dtypes=("bfloat16",),
    setup_hint="Install pace-vllm beside a CPU build of vLLM, on a processor with AVX512-BF16.",
)
