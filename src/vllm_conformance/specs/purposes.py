"""Why the suite sets each argument and variable. Whatever else an engine gets is the user's, or its case's subject."""

from __future__ import annotations

import os
from collections.abc import Iterable

from vllm_conformance.engine.environment import FORCED
from vllm_conformance.specs.spec import EngineSpec

PURPOSES = {
    "to size a tiny engine": (
        "max_model_len max_num_seqs max_num_batched_tokens enable_chunked_prefill kv_cache_memory_bytes "
        "gpu_memory_utilization num_gpu_blocks_override block_size max_logprobs limit_mm_per_prompt"
    ),
    "to share the host with other engines": (
        "OMP_NUM_THREADS NUMBA_NUM_THREADS TOKENIZERS_PARALLELISM VLLM_CPU_OMP_THREADS_BIND VLLM_CPU_SIM_MULTI_NUMA "
        "SENDNN_INFERENCE_UPDATE_THREAD_CONFIG MASTER_PORT"
    ),
    "to keep it from reaching outside": " ".join([*FORCED, "MASTER_ADDR"]),
    "to read its statistics and reuse its graphs": "disable_log_stats VC_REUSE_GRAPHS",
    "to get the precision that the case asks for": "mamba_ssm_cache_dtype TRITON_F32_DEFAULT",
}
NAMES = frozenset(name for names in PURPOSES.values() for name in names.split())


def set_by_suite(spec: EngineSpec, arguments: Iterable[str], variables: Iterable[str]) -> dict[str, list[str]]:
    own = {*arguments} - spec.given.engine.keys() | {*variables} - (os.environ.keys() - FORCED.keys())
    return {purpose: present for purpose, names in PURPOSES.items() if (present := sorted(own & {*names.split()}))}
