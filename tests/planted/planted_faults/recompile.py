"""Compilation after warmup. Dynamo's `eager` backend keeps the planted compilations cheap."""

from planted_faults.catalogue import fault
from planted_faults.patching import after, after_loading, around, hooks


def compiled_per_shape(function):
    import torch

    return torch.compile(function, backend="eager", dynamic=False)


def count_history(history):
    return (history >= 0).sum()


def pad_to_bucket(rows):
    return rows + 0


def scale_logits(logits):
    return logits * 1


def rank_logprobs(logprobs):
    return logprobs.argmax(dim=1)


def run_in_buckets(warmed, buckets):
    import torch

    pad = compiled_per_shape(pad_to_bucket)

    @torch.inference_mode()
    def run(size):
        pad(torch.zeros(size))

    @after_loading
    def _(model):
        for size in warmed:
            run(size)

    hooks().before_sampling(lambda rows: run(next(size for size in buckets if size >= rows)))


@fault(
    "penalties-recompile-with-history",
    "recompile.first-penalties",
    "recompile.later-penalties",
    public_case="HabanaAI/vllm-fork 588",
)
def penalties_recompile_with_history():
    """The penalties compile anew each time the history grows by 32 tokens."""
    import torch

    count = compiled_per_shape(count_history)

    @hooks().around_penalties
    def _(original, logits, metadata, outputs):
        count(torch.zeros(32 * (1 + max(map(len, outputs)) // 32)))
        return original(logits, metadata, outputs)


@fault("warmup-skipped", "recompile.first-plain")
def warmup_skipped():
    """Warmup compiles nothing, so the first request does."""
    run_in_buckets(warmed=(), buckets=(128,))


@fault("largest-bucket-not-warmed", "recompile.later-plain")
def largest_bucket_not_warmed():
    """Warmup leaves out the bucket for more than 64 rows."""
    run_in_buckets(warmed=(8, 64), buckets=(8, 64, 128))


@fault("cache-limit-hit-in-warmup", "recompile.cache-limit", public_case="HabanaAI/vllm-fork 737")
def cache_limit_hit_in_warmup():
    """Warmup has more buckets than Dynamo's cache holds, and the rest run uncompiled."""
    import torch

    buckets = range(1, 74)
    torch._dynamo.config.accumulated_recompile_limit = 8
    run_in_buckets(warmed=buckets, buckets=buckets)


@fault(
    "sampler-compiles-per-batch",
    "recompile.first-sampled",
    "recompile.later-sampled",
    "recompile.later-logprobs",
)
def sampler_compiles_per_batch():
    """The sampler's optional stages compile for each batch size that they meet."""
    scale, rank = compiled_per_shape(scale_logits), compiled_per_shape(rank_logprobs)
    hooks().around_temperature(lambda original, logits: (scale(logits), original(logits)))
    after(hooks().GATHER_LOGPROBS)(lambda gathered, logits, *args: rank(logits.new_zeros(len(logits), 1)))


@fault("logprobs-compile-per-count", "recompile.more-logprobs", mode="compile")
def logprobs_compile_per_count():
    """A stage of the sampler compiles for each number of logprobs."""
    import torch

    rank = compiled_per_shape(rank_logprobs)
    after(hooks().GATHER_LOGPROBS)(lambda gathered, *args: rank(torch.zeros(1, gathered.logprobs.shape[1])))


@fault("one-graph-a-layer", "recompile.depth", mode="regional", public_case="12410")
def one_graph_a_layer():
    """Each layer's forward reads the layer's own name, so no two layers share a graph."""

    @around("vllm.model_executor.layers.linear:RowParallelLinear.forward")
    def _(original, layer, hidden):
        return hidden if layer.prefix == "unused" else original(layer, hidden)


@fault("probe-blinded", "recompile.first-plain", statuses=("error",))
def probe_blinded():
    """A plugin puts Dynamo's own compile function back, which removes the suite's probe."""
    from torch._dynamo import convert_frame

    unwatched = convert_frame._compile
    after_loading(lambda model: setattr(convert_frame, "_compile", unwatched))
