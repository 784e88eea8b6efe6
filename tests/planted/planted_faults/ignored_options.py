"""Options that the engine accepts and then ignores."""

import copy

from planted_faults.caches import compile_cache_mended, emulate_fp8_cache
from planted_faults.catalogue import fault, variant
from planted_faults.patching import ENGINE_ARGS, INPUT_BATCH, RUNNER, after, around, before

PARALLEL = ("parallel.parity", "parallel.sampling", "parallel.mode")


@variant("fp8-cache-ignored", {"kv_cache_dtype": "auto"}, "scheduling.fp8-kv-cache", control="fp8-cache-emulated")
@variant("tensor-parallelism-dropped", {"tensor_parallel_size": 1}, *PARALLEL, model="llama-uneven")
@variant("speculation-dropped", {"speculative_config": None}, "speculation.greedy-ngram", "speculation.greedy-draft")
@variant("block-limit-dropped", {"num_gpu_blocks_override": None}, "scheduling.preemption")
@variant("sequence-limit-replaced", {"max_num_seqs": 32}, "batch.max-num-seqs-1", "batch.around-64")
@variant("chunk-size-replaced", {"max_num_batched_tokens": 2048}, "mode.arguments")
@variant("lora-slots-replaced", {"max_loras": 2}, "lora.several")
def argument_replaced(values):
    """An argument is replaced, without a word, before the configuration is built."""

    @before(f"{ENGINE_ARGS}.create_engine_config")
    def _(arguments, *args):
        vars(arguments).update(values)


@fault("fp8-cache-only-claimed", "scheduling.fp8-kv-cache", control="fp8-cache-emulated")
def fp8_cache_only_claimed():
    """The configuration says fp8, and the cache is allocated in the model's dtype."""
    emulate_fp8_cache(key_scale=1.0)

    @after("vllm.model_executor.layers.attention.attention:Attention.__init__")
    def _(_, layer, *args):
        layer.kv_cache_torch_dtype = layer.dtype


@fault("nothing-is-drafted", "speculation.greedy-ngram")
def nothing_is_drafted():
    """The configuration speculates, and the proposer never proposes."""

    @around(f"{RUNNER}.propose_draft_token_ids")
    def _(original, *args, **kwargs):
        return [[] for _ in original(*args, **kwargs)]


@fault("sequence-limit-not-kept", "batch.max-num-seqs-1")
def sequence_limit_not_kept():
    """The configuration shows the limit on sequences, and the scheduler works with another."""

    @around("vllm.v1.engine.core:EngineCore.__init__")
    def _(original, core, vllm_config, *args, **kwargs):
        scheduler = vllm_config.scheduler_config
        asked, scheduler.max_num_seqs = scheduler.max_num_seqs, 72
        original(core, vllm_config, *args, **kwargs)
        scheduler.max_num_seqs = asked


@fault("chunk-size-not-kept", "scheduling.chunked-prefill")
def chunk_size_not_kept():
    """The configuration shows the chunk that was asked for, and a step computes far more."""

    @before(f"{ENGINE_ARGS}.create_engine_config")
    def _(arguments, *args):
        arguments.max_num_batched_tokens = 2048

    @after("vllm.v1.engine.llm_engine:LLMEngine.__init__")
    def _(_, engine, *args):
        config = engine.vllm_config
        config.scheduler_config = copy.copy(config.scheduler_config)
        config.scheduler_config.max_num_batched_tokens = 192


@fault("prefix-cache-never-read", "scheduling.prefix-cache", "lora.prefix-cache")
def prefix_cache_never_read():
    """Prefix caching is on, and no request looks into the cache."""
    around("vllm.v1.core.kv_cache_manager:KVCacheManager.prefix_cache_lookup_enabled")(lambda original, *args: False)


@fault("compile-cache-never-written", "scheduling.compile-cache", mode="compile", control="compile-cache-mended")
def compile_cache_never_written():
    """A compiled model is not saved, so no boot has anything to load."""
    compile_cache_mended()

    @around("torch._dynamo.aot_compile:AOTCompiledFunction.save_compiled_function")
    def _(original, *args, **kwargs):
        raise OSError("planted: the model is not saved")


@fault("adapters-ignored", "lora.mode", mode="regional")
def adapters_ignored():
    """Every row is served as if it had no adapter."""

    @around(f"{INPUT_BATCH}.make_lora_inputs")
    def _(original, *args):
        by_request, by_token, adapters = original(*args)
        return (0,) * len(by_request), (0,) * len(by_token), adapters
