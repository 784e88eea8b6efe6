"""Cached keys, metadata and compiled code that are stale or belong elsewhere."""

from planted_faults.catalogue import fault, harness_plant
from planted_faults.patching import ATTENTION, ATTENTION_BUILDER, after, around, hooks


@fault("replay-reads-stale-lengths", "scheduling.long-decode", public_case="33638")
def replay_reads_stale_lengths():
    """After 50 decode steps in a row, attention gets the sequence lengths of the step before."""
    streak = [0]

    @around(f"{ATTENTION_BUILDER}.build")
    def _(original, builder, common_prefix_len, common_attn_metadata, **kwargs):
        common = common_attn_metadata
        streak[0] = streak[0] + 1 if common.max_query_len == 1 and common.seq_lens.min() > 1 else 0
        if streak[0] > 50:
            common = common.replace(seq_lens=common.seq_lens - 1)
        return original(builder, common_prefix_len, common, **kwargs)


@fault("block-hash-ignores-prefix", "scheduling.prefix-cache")
def block_hash_ignores_prefix():
    """A block is found in the prefix cache by its own tokens, whatever came before them."""

    @around("vllm.v1.core.kv_cache_utils:hash_block_tokens")
    def _(original, hash_function, parent, *args):
        return original(hash_function, None, *args)


@fault("block-hash-ignores-last-token", "scheduling.prefix-cache")
def block_hash_ignores_last_token():
    """A block's last token is left out of its hash."""

    @around("vllm.v1.core.kv_cache_utils:hash_block_tokens")
    def _(original, hash_function, parent, tokens, *args):
        return original(hash_function, parent, tokens[:-1], *args)


@harness_plant("compile-cache-mended")
def compile_cache_mended():
    """Inductor's loaded function gets the method that vLLM calls on it, so the CPU can use its compile cache."""

    @after("torch.compiler:load_compiled_function")
    def _(loaded, *args):
        loaded._artifacts.compiled_fn.finalize_loading = lambda config: None


@fault(
    "compile-cache-ignores-config",
    "scheduling.compile-cache",
    mode="compile",
    public_case="53366",
    control="compile-cache-mended",
)
def compile_cache_ignores_config():
    """The compile cache's key leaves out the configuration."""
    compile_cache_mended()
    around("vllm.compilation.caching:aot_compile_hash_factors")(lambda original, config: [])


def emulate_fp8_cache(key_scale, rounds=True):
    """vLLM allocates its 8-bit cache, and the 16-bit kernels work on a wide twin of it."""
    import torch

    twins = {}

    def twin_of(layer, cache):
        if layer not in twins or twins[layer].shape != cache.shape:
            twins[layer] = torch.zeros(cache.shape, dtype=layer.dtype)
        return twins[layer]

    around(f"{ATTENTION.partition(':')[0]}:_get_attn_isa")(lambda original, *args: original(*args[:3]))
    for owner in (ATTENTION, ATTENTION_BUILDER):
        after(f"{owner}.__init__")(lambda _, built, *args: setattr(built, "kv_cache_dtype", "auto"))

    @around(f"{ATTENTION}.do_kv_cache_update")
    def _(original, attention, layer, key, value, cache, *args):
        if rounds:
            key, value = (part.to(torch.float8_e4m3fn).to(part.dtype) for part in (key, value))
        return original(attention, layer, key * key_scale, value, twin_of(layer, cache), *args)

    @around(f"{ATTENTION}.forward")
    def _(original, attention, layer, query, key, value, cache, *args, **kwargs):
        return original(attention, layer, query, key, value, twin_of(layer, cache), *args, **kwargs)


@harness_plant("fp8-cache-emulated")
def fp8_cache_emulated():
    """A right fp8 cache for any CPU: it holds values rounded to e4m3."""
    emulate_fp8_cache(key_scale=1.0)


@harness_plant("fp8-cache-never-rounds")
def fp8_cache_never_rounds():
    """The engine boots with an fp8 cache, and computes as it would without one."""
    emulate_fp8_cache(key_scale=1.0, rounds=False)


@fault("fp8-cache-wrong-scale", "scheduling.fp8-kv-cache", control="fp8-cache-emulated")
def fp8_cache_wrong_scale():
    """Keys leave the fp8 cache with the scale of another format, whose largest value is 240 and not 448."""
    emulate_fp8_cache(key_scale=240 / 448)


@fault("cached-state-not-copied", "batch.cached-state-align", model="qwen3_next")
def cached_state_not_copied():
    """A request that finds its prefix in the cache starts from an empty recurrent state."""
    around(hooks().COPY_STATES)(lambda *args, **kwargs: None)
