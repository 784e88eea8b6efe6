"""Faults of one batch size, or of one row."""

from planted_faults.catalogue import fault
from planted_faults.patching import ATTENTION, ATTENTION_BUILDER, after, around, before, hooks

AROUND = tuple(f"batch.around-{size}" for size in (8, 16, 32, 64))


def after_decode(act):
    """Call the decorated function with the hidden states of each step that has one token a row."""

    @hooks().after_forward
    def _(hidden, requests, runner):
        if len(hidden) == requests:
            act(hidden)


@fault("batch-1-crashes", "batch.single", "batch.drain", public_case="tt-metal 17422")
def batch_1_crashes():
    """A decode step with one row raises."""

    @after_decode
    def _(hidden):
        if len(hidden) == 1:
            raise IndexError("planted: the batch dimension was squeezed away")


@fault("max-num-seqs-1-fails-warmup", "batch.max-num-seqs-1", public_case="sendnn-inference 466")
def max_num_seqs_1_fails_warmup():
    """Warmup needs two sequences, whatever the engine allows."""

    @before("vllm.v1.worker.cpu_worker:CPUWorker.compile_or_warm_up_model")
    def _(worker):
        if worker.scheduler_config.max_num_seqs < 2:
            raise ValueError("planted: warmup needs two sequences")


@fault("rows-past-tile", *AROUND[2:], public_case="tt-metal 19798")
def rows_past_tile():
    """In decode, rows past the first tile of 32 repeat that tile."""

    @after_decode
    def _(hidden):
        hidden[32:] = hidden[: max(0, len(hidden) - 32)].clone()


@fault("remainder-row-5-percent", *AROUND)
def remainder_row():
    """A row that is alone in the last tile of 8 is 5% too large."""

    @after_decode
    def _(hidden):
        if len(hidden) > 8 and len(hidden) % 8 == 1:
            hidden[-1] *= 1.05


@fault("padding-row-overwrites-cache", *AROUND, public_case="vllm-gaudi 1431")
def padding_row_overwrites_cache():
    """A batch is padded to a multiple of 8, and a padding row writes to the first row's newest slot."""

    @after(f"{ATTENTION}.do_kv_cache_update")
    def _(_, attention, layer, key, value, cache, slots):
        if len(slots) > 4 and len(slots) % 8 == 7:
            attention.do_kv_cache_update(layer, key[:1] * 0, value[:1] * 0, cache, slots[:1])


@fault("new-block-loses-first-token", "scheduling.recycled-state")
def new_block_loses_first_token():
    """A decoded token that opens a block is cached with a value of zero."""
    rows = []

    @after(f"{ATTENTION_BUILDER}.build")
    def _(metadata, builder, *args):
        starts, lengths = metadata.query_start_loc, metadata.seq_lens
        opens_block = (starts.diff() == 1) & (lengths > 1) & (lengths % builder.block_size == 1)
        rows[:] = starts[:-1][opens_block].tolist()

    @before(f"{ATTENTION}.do_kv_cache_update")
    def _(attention, layer, key, value, *args):
        value[rows] = 0


@fault("one-token-prompt-not-cached", "batch.one-token-prompt", "scheduling.recycled-state")
def one_token_prompt_not_cached():
    """A one-token prompt writes nothing, and reads what its block last held."""
    rows = []

    @after(f"{ATTENTION_BUILDER}.build")
    def _(metadata, *args):
        rows[:] = metadata.query_start_loc[:-1][metadata.seq_lens == 1].tolist()

    @around(f"{ATTENTION}.do_kv_cache_update")
    def _(original, attention, layer, key, value, cache, slots):
        kept = [row for row in range(len(slots)) if row not in rows]
        if kept:
            original(attention, layer, key[kept], value[kept], cache, slots[kept])


@fault(
    "one-token-prompt-reads-old-state",
    "batch.one-token-prompt",
    "scheduling.recycled-state",
    "batch.reused-state",
    model="granitemoehybrid-uncached",
    public_case="51562",
)
def one_token_prompt_reads_old_state():
    """A one-token prompt is taken for a decode, and starts from its slot's old recurrent state."""

    @around("vllm.v1.attention.backends.mamba_attn:BaseMambaAttentionMetadataBuilder._compute_common_metadata")
    def _(original, builder, common, **kwargs):
        prefilling = common.is_prefilling & (common.query_start_loc_cpu.diff() > 1)
        return original(builder, common.replace(is_prefilling=prefilling), **kwargs)


@fault("last-row-keeps-old-blocks", "batch.drain")
def last_row_keeps_old_blocks():
    """The last request of a draining batch moves to row 0 without its first block."""
    hooks().lose_first_block_of_last_row()


@fault("qkv-split-ignores-batch", "parity.prompt", "batch.around-8", public_case="HabanaAI/vllm-fork 588")
def qkv_split_ignores_batch():
    """With several prompts in a step, the fused projection's split gives the query heads in reverse."""

    @around(f"{ATTENTION}.forward")
    def _(original, attention, layer, query, key, value, cache, metadata, *args, **kwargs):
        if metadata and (metadata.query_start_loc.diff() > 1).sum() > 1:
            query = query.flip(1)
        return original(attention, layer, query, key, value, cache, metadata, *args, **kwargs)
