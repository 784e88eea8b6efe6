"""Vectors that are pooled over the wrong tokens, or finished wrongly."""

from planted_faults.catalogue import fault
from planted_faults.patching import RUNNER, after_loading, around, before
from planted_faults.recompile import compiled_per_shape, pad_to_bucket

METHODS = "vllm.model_executor.layers.pooler.seqwise.methods"
ENCODER, DECODER = {"model": "bert-mean"}, {"model": "qwen3-embedding"}


@fault("mean-counts-one-token-more", "pooling.alone", **ENCODER)
def mean_counts_one_token_more():
    """The mean is divided by one more than the prompt's length."""

    @around(f"{METHODS}:MeanPool.forward")
    def _(original, method, states, metadata):
        lengths = metadata.prompt_lens[:, None]
        return original(method, states, metadata) * lengths / (lengths + 1)


@fault("first-token-of-the-batch", "pooling.batch", "pooling.server", model="roberta-cls")
def first_token_of_the_batch():
    """Each prompt but the first is pooled from the token before its own first."""
    around(f"{METHODS}:CLSPool.forward")(
        lambda original, method, states, metadata: states[
            (metadata.get_pooling_cursor().first_token_indices_gpu - 1).clamp_min(0)
        ]
    )


@fault("activation-follows-first-row", "pooling.activation", **DECODER)
def activation_follows_first_row():
    """A whole batch is normalised or not, as its first request asks."""

    @before("vllm.model_executor.layers.pooler.seqwise.heads:EmbeddingPoolerHead.forward")
    def _(head, pooled, metadata):
        metadata.pooling_params[:] = [metadata.pooling_params[0]] * len(metadata.pooling_params)


@fault("segments-dropped", "pooling.pairs", model="bert-reranker")
def segments_dropped():
    """Every token gets the query's segment."""
    around(f"{RUNNER}._init_model_kwargs")(lambda original, *args: {})


@fault("later-chunk-restarts-positions", "pooling.chunked", "pooling.cached", **DECODER)
def later_chunk_restarts_positions():
    """The positions of a step count from its first token, whatever was computed before."""
    around("vllm.model_executor.models.qwen3:Qwen3Attention.forward")(
        lambda original, attention, positions, hidden_states: original(
            attention, positions - positions[0], hidden_states
        )
    )


@fault("embedded-image-channels-reversed", "pooling.images", model="clip")
def embedded_image_channels_reversed():
    """The tower reads red as blue."""
    around("vllm.model_executor.models.clip:CLIPVisionEmbeddings.forward")(
        lambda original, embeddings, pixels: original(embeddings, pixels.flip(1))
    )


@fault("pooler-compiles-per-batch", "pooling.recompile", **DECODER)
def pooler_compiles_per_batch():
    """The pooler compiles for each number of tokens that it meets."""
    pad = compiled_per_shape(pad_to_bucket)
    before(f"{METHODS}:LastPool.forward")(lambda method, states, metadata: pad(states))


@fault("pooling-model-uncompiled", "pooling.mode", mode="compile", **DECODER)
def pooling_model_uncompiled():
    """A model that is adapted for pooling loses its compilation."""
    after_loading(lambda model: setattr(model.model, "do_not_compile", True))
