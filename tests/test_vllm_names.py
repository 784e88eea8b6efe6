"""Every vLLM name that the suite uses exists: in the installed vLLM, or in each wheel in the folder VC_WHEELS.

The source is read and never imported, so a wheel for any hardware will do.
"""

import ast
import importlib.util
import os
import re
import zipfile
from dataclasses import fields
from pathlib import Path

import pytest

from vllm_conformance.backends import known_backends
from vllm_conformance.core.paths import PACKAGE
from vllm_conformance.core.traffic import Request
from vllm_conformance.engine.environment import FORCED
from vllm_conformance.lab.spec import EngineSpec
from vllm_conformance.models.catalogue import built_in_models
from vllm_conformance.models.checkpoint import Checkpoint
from vllm_conformance.planning.discovery import all_requirements

ARGUMENTS_OF_SET_UPS = (
    "worker_extension_cls tensor_parallel_size num_gpu_blocks_override kv_cache_dtype hf_overrides speculative_config "
    "enable_lora max_lora_rank max_loras max_cpu_loras enable_prefix_caching block_size "
    "structured_outputs_config runner pooler_config limit_mm_per_prompt enable_prompt_embeds "
    "pipeline_parallel_size data_parallel_size enable_expert_parallel decode_context_parallel_size "
    "prefill_context_parallel_size distributed_executor_backend kv_transfer_config enable_sleep_mode load_format"
)
# Names that the suite reaches through an object, by the file and class that define them.
MEMBERS = {
    (
        "entrypoints/llm.py",
        "LLM",
    ): "collective_rpc get_tokenizer get_metrics reset_prefix_cache llm_engine sleep wake_up",
    ("v1/engine/llm_engine.py", "LLMEngine"): (
        "add_request step abort_request remove_lora vllm_config model_config engine_core lora_request "
        "reset_encoder_cache"
    ),
    ("v1/engine/core_client.py", "InprocClient"): "shutdown",
    ("v1/engine/core.py", "EngineCore"): "batch_queue",
    ("v1/core/sched/scheduler.py", "Scheduler"): "kv_cache_config",
    ("v1/kv_cache_interface.py", "KVCacheConfig"): "kv_cache_groups",
    ("v1/worker/worker_base.py", "WorkerBase"): "rank device get_model model_runner vllm_config",
    ("lora/request.py", "LoRARequest"): "lora_name lora_int_id lora_path load_inplace",
    ("outputs.py", "RequestOutput"): "request_id outputs finished prompt_logprobs num_cached_tokens",
    ("outputs.py", "CompletionOutput"): "index token_ids logprobs finish_reason",
    ("sampling_params.py", "RequestOutputKind"): "DELTA",
    ("platforms/interface.py", "Platform"): "device_name get_device_name is_cpu validate_request",
    ("compilation/counter.py", "CompilationCounter"): (
        "num_aot_compiles num_aot_artifacts_saved num_aot_artifacts_loaded "
        "num_compiled_artifacts_saved num_compiled_artifacts_loaded"
    ),
    (
        "config/model.py",
        "ModelConfig",
    ): "dtype max_model_len hf_config using_transformers_backend quantization enable_prompt_embeds",
    ("pooling_params.py", "PoolingParams"): "task use_activation extra_kwargs",
    ("config/cache.py", "CacheConfig"): "block_size enable_prefix_caching cache_dtype num_gpu_blocks",
    ("config/lora.py", "LoRAConfig"): "max_loras",
    ("config/compilation.py", "CompilationConfig"): "static_forward_context cudagraph_capture_sizes",
    ("config/structured_outputs.py", "StructuredOutputsConfig"): "backend",
    ("v1/attention/backends/registry.py", "AttentionBackendEnum"): "get_path TRITON_ATTN",
    ("model_executor/layers/attention/attention.py", "Attention"): "get_attn_backend kv_cache kv_cache_dtype",
    ("config/scheduler.py", "SchedulerConfig"): "max_num_seqs max_num_batched_tokens enable_chunked_prefill",
    (
        "config/speculative.py",
        "SpeculativeConfig",
    ): "method model num_speculative_tokens prompt_lookup_min prompt_lookup_max",
}
STRINGS = {
    "v1/metrics/loggers.py": [
        *("vllm:num_preemptions", "vllm:num_requests_running", "vllm:kv_cache_usage_perc", "vllm:generation_tokens"),
        *("vllm:prefix_cache_hits", "vllm:request_success", "vllm:cache_config_info"),
    ],
    "v1/spec_decode/metrics.py": [
        "vllm:spec_decode_num_draft_tokens",
        "vllm:spec_decode_num_accepted_tokens",
    ],
    "config/speculative.py": ["ngram", "draft_model"],
    "envs.py": [
        *(name for name in FORCED if name.startswith("VLLM")),
        "VLLM_ENABLE_V1_MULTIPROCESSING",
        "VLLM_CACHE_ROOT",
        "VLLM_CPU_OMP_THREADS_BIND",
    ],
}
# Fields of SamplingParams that `scheduling` does not vary, and why.
EXCUSED = {
    "max_tokens": "every churning schedule varies it",
    **dict.fromkeys(
        ["detokenize", "skip_special_tokens", "spaces_between_special_tokens", "include_stop_str_in_output"],
        "changes the text alone, which `server` judges",
    ),
    **dict.fromkeys(
        ["flat_logprobs", "output_kind", "stream_interval", "routed_experts_prompt_start"],
        "changes how results are handed over",
    ),
    **dict.fromkeys(["skip_clone", "output_text_buffer_length", "skip_reading_prefix_cache"], "internal"),
    **dict.fromkeys(
        ["extra_args", "watermarking", "trace_decode_token_ids", "thinking_token_budget"],
        "acts only with an engine option or a parser that the suite does not set",
    ),
    "structured_outputs": "`structured` sends it beside each of the other fields",
    "repetition_detection": "the scheduler applies it, the same on every backend",
    **dict.fromkeys(["prompt_logprob_token_ids", "prompt_logprob_start"], "needs the V2 model runner"),
}


def sources():
    if wheels := os.environ.get("VC_WHEELS"):
        return {wheel.name: zipfile.Path(wheel, "vllm/") for wheel in sorted(Path(wheels).glob("vllm-*.whl"))}
    return {"installed": Path(importlib.util.find_spec("vllm").origin).parent}


@pytest.fixture(params=sources(), scope="module")
def vllm(request):
    return sources()[request.param]


def class_in(vllm, file, name):
    tree = ast.parse((vllm / file).read_text(encoding="utf-8"))
    return next(node for node in ast.walk(tree) if isinstance(node, ast.ClassDef) and node.name == name)


def names_in(tree):
    named = (getattr(node, kind, None) for node in ast.walk(tree) for kind in ("name", "attr", "id", "arg"))
    return set(filter(None, named))


def declared_fields(vllm, file, name):
    return {node.target.id for node in class_in(vllm, file, name).body if isinstance(node, ast.AnnAssign)}


def is_module(package, name):
    return (package / f"{name}.py").exists() or (package / name / "__init__.py").exists()


def test_imports(vllm):
    nodes = [node for file in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(file.read_text()))]
    imports = [
        node for node in nodes if isinstance(node, ast.ImportFrom) and re.match(r"vllm(\.|$)", node.module or "")
    ]
    assert imports
    for node in imports:
        path = "/".join(node.module.split(".")[1:])
        file = vllm / f"{path}.py" if (vllm / f"{path}.py").exists() else vllm / f"{path}/__init__.py".lstrip("/")
        for alias in (each for each in node.names if not is_module(vllm / path, each.name)):
            assert alias.name in names_in(ast.parse(file.read_text(encoding="utf-8"))), (
                node.module,
                alias.name,
            )


@pytest.mark.parametrize("owner", MEMBERS, ids=lambda owner: owner[1])
def test_members(vllm, owner):
    assert set(MEMBERS[owner].split()) - names_in(class_in(vllm, *owner)) == set()


def test_groups_of_the_cache_have_a_spec_or_a_manager(vllm):
    file = "v1/kv_cache_interface.py"
    if "class KVCacheGroupSpec" in (vllm / file).read_text(encoding="utf-8"):
        assert "kv_cache_spec" in declared_fields(vllm, file, "KVCacheGroupSpec")
        names = names_in(class_in(vllm, file, "KVCacheSpec"))
        assert {"block_size", "page_size_bytes", "max_memory_usage_bytes"} <= names
        assert class_in(vllm, file, "MambaSpec")
    else:
        names = names_in(class_in(vllm, file, "KVCacheGroup"))
        assert {"block_size", "manager_cls", "max_allocated_blocks_per_request"} <= names
        assert class_in(vllm, "v1/core/single_type_kv_cache_manager.py", "MambaManager")


@pytest.mark.parametrize("file", STRINGS)
def test_strings(vllm, file):
    text = (vllm / file).read_text(encoding="utf-8")
    assert [string for string in STRINGS[file] if f'"{string}"' not in text] == []


def test_engine_arguments_of_every_backend_mode_and_recipe(vllm):
    checkpoint = Checkpoint("folder", 512, (), None, 64, None, (), frozenset())
    used, compilation = set(ARGUMENTS_OF_SET_UPS.split()), set()
    for backend in known_backends().values():
        for mode in backend.all_modes:
            for model in built_in_models().values():
                arguments = EngineSpec(backend, model, mode, "bfloat16").arguments(checkpoint, {}, False)
                used |= arguments.keys()
                compilation |= arguments.get("compilation_config", {}).keys()
    assert used - declared_fields(vllm, "engine/arg_utils.py", "EngineArgs") == set()
    assert compilation - declared_fields(vllm, "config/compilation.py", "CompilationConfig") == set()


def test_each_sampling_field_is_covered_or_excused(vllm):
    present = {name for name in declared_fields(vllm, "sampling_params.py", "SamplingParams") if name[0] != "_"}
    used = {field.name for field in fields(Request)} - {
        "prompt",
        "adapter",
        "arrives",
        "abort_after",
        "images",
        "embeddings",
        "kv_transfer",
    }
    assert used - present == set()
    covered = {name for name in present if f"scheduling.field-{name.replace('_', '-')}" in all_requirements()}
    assert present - covered - EXCUSED.keys() == set()
