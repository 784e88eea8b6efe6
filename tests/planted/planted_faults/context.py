"""Faults that need a long sequence, a large batch or a full cache."""

from planted_faults.batch import after_decode
from planted_faults.catalogue import fault, variant
from planted_faults.numerics import ROTARY
from planted_faults.patching import ATTENTION_BUILDER, RUNNER, after, after_loading, around, before, hooks
from planted_faults.recompile import compiled_per_shape, pad_to_bucket

FAR = ("context.prompt", "context.decode")


def change_attention_inputs(change):
    """The function gets the metadata that attention is about to be built from, and gives the fields to replace."""

    @around(f"{ATTENTION_BUILDER}.build")
    def _(original, builder, common_prefix_len, common_attn_metadata, **kwargs):
        common = common_attn_metadata
        return original(builder, common_prefix_len, common.replace(**change(common)), **kwargs)


@variant("rope-wraps-at-1024", 1024, *FAR, model="llama-yarn")
@variant("rope-wraps-at-8192", 8192, *FAR, model="llama-yarn")
def rope_wraps(period):
    """RoPE's table is too short, and later positions start it again."""
    import torch

    @after(f"{ROTARY}.__init__")
    def _(_, rope, *args):
        rope.cos_sin_cache[:] = rope.cos_sin_cache[torch.arange(len(rope.cos_sin_cache)) % period]


@variant("positions-in-fp16", None, *FAR, model="llama-yarn")
@variant("latent-positions-in-fp16", None, *FAR, model="deepseek_v2-yarn")
@variant("windowed-positions-in-fp16", None, *FAR, model="mistral")
def positions_in_fp16(_):
    """Positions pass through float16, which holds only every second one past 2,048."""

    @around(f"{RUNNER}._model_forward")
    def _(original, runner, *args, positions, **kwargs):
        return original(runner, *args, positions=positions.half().long(), **kwargs)


@variant("far-block-lost", None, "context.decode", model="llama-yarn")
@variant("hybrid-far-block-lost", None, "context.decode", model="granitemoehybrid-uncached")
def far_block_lost(_):
    """In decode past 4,096 tokens, attention reads one block twice and another never."""

    @change_attention_inputs
    def _(common):
        table = common.block_table_tensor.clone()
        if common.max_query_len == 1:
            far = common.seq_lens > 4096
            table[far, 9] = table[far, 8]
        return {"block_table_tensor": table}


@fault("state-lost-between-chunks", "context.prompt", model="granitemoehybrid-uncached")
def state_lost_between_chunks():
    """Past 4,096 tokens, a recurrent layer starts each chunk of a prompt from a state half as large."""

    @around(f"{RUNNER}._model_forward")
    def _(original, runner, *args, positions, **kwargs):
        if len(positions) > 512 and positions.max() > 4096:
            for layer in runner.compilation_config.static_forward_context.values():
                if "Mamba" in type(layer).__name__:
                    layer.kv_cache[1].mul_(0.5)
        return original(runner, *args, positions=positions, **kwargs)


@fault("rows-past-256", "context.large-batch", model="llama-yarn")
def rows_past_256():
    """A row's index is kept in a byte, so rows past 256 repeat the first ones."""

    @after_decode
    def _(hidden):
        hidden[256:] = hidden[: max(0, len(hidden) - 256)].clone()


@fault("last-row-of-a-full-batch", "batch.configured")
def last_row_of_a_full_batch():
    """When the batch is as large as the engine allows, its last row serves as padding."""

    @hooks().after_forward
    def _(hidden, requests, runner):
        if len(hidden) == requests == runner.max_num_reqs:
            hidden[-1] = hidden[0]


@fault("last-block-is-scratch", "context.full-cache", mode="compile")
def last_block_is_scratch():
    """A kernel uses the cache's last block as scratch space."""

    @before(f"{RUNNER}._sample")
    def _(runner, *args):
        for cache in runner.kv_caches:
            cache.select(list(cache.shape).index(runner.kv_cache_config.num_blocks), -1).zero_()


@variant(
    "length-buckets-run-out",
    lambda runner: runner.input_batch.num_tokens_no_spec[0] > 4096,
    "context.recompile-long",
    mode="compile",
)
@variant(
    "batch-buckets-run-out",
    lambda runner: runner.input_batch.num_reqs > 256,
    "context.recompile-large-batch",
    mode="compile",
)
@variant(
    "block-buckets-run-out",
    lambda runner: runner.input_batch.block_table[0].get_numpy_array().max() > 280,
    "context.recompile-full-cache",
    mode="compile",
)
def buckets_run_out(is_beyond):
    """Warmup's buckets end short of what the engine allows."""
    import torch

    pad = torch.inference_mode()(compiled_per_shape(pad_to_bucket))
    after_loading(lambda model: pad(torch.zeros(2)))
    before(f"{RUNNER}._sample")(lambda runner, *args: is_beyond(runner) and pad(torch.zeros(3)))
