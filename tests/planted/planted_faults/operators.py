"""Operators that are right at a tiny model's shapes and wrong at a real one's."""

from planted_faults.catalogue import fault
from planted_faults.patching import ATTENTION, after, around

OPERATOR = "vllm.model_executor.custom_op:CustomOp.forward"
PRODUCT = "vllm.model_executor.layers.linear:UnquantizedLinearMethod.apply"


def after_operator(class_name):
    def install(act):
        @after(OPERATOR)
        def _(result, layer, *inputs):
            if type(layer).__name__ == class_name:
                act(result[0] if isinstance(result, tuple) else result, layer, *inputs)

    return install


@fault("norm-sums-8192-values", "kernel.shapes-norm")
def norm_sums_8192_values():
    """A norm's sum of squares covers the first 8,192 values of a row."""

    @after_operator("RMSNorm")
    def _(normed, *args):
        normed *= max(1, normed.shape[-1] / 8192) ** 0.5


@fault("activation-drops-its-tail", "kernel.shapes-activation", "kernel.3d-activation")
def activation_drops_its_tail():
    """A gated activation works in tiles of 128 columns, and leaves the rest empty."""

    @after_operator("SiluAndMul")
    def _(gated, *args):
        gated[..., gated.shape[-1] // 128 * 128 :] = 0


@fault("positions-in-16-bits", "kernel.shapes-rotary", "kernel.strided-rotary")
def positions_in_16_bits():
    """The rotary op keeps 16 bits of a position."""

    @around(OPERATOR)
    def _(original, layer, *args, **kwargs):
        is_rotary = args and "RotaryEmbedding" in type(layer).__name__
        return original(layer, *((args[0] % 2**16, *args[1:]) if is_rotary else args), **kwargs)


@fault("strides-ignored", "kernel.strided-norm", "kernel.strided-linear")
def strides_ignored():
    """A kernel takes its input's rows to lie end to end."""

    def packed(rows):
        return rows.as_strided(rows.shape, rows.contiguous().stride())

    around(PRODUCT)(lambda original, method, layer, rows, *args: original(method, layer, packed(rows), *args))

    @around(OPERATOR)
    def _(original, layer, rows, *args, **kwargs):
        return original(layer, packed(rows) if "Norm" in type(layer).__name__ else rows, *args, **kwargs)


@fault("batch-axis-flattened", "kernel.3d-norm", "kernel.3d-linear")
def batch_axis_flattened():
    """A result keeps the two axes that its kernel works in."""
    around(PRODUCT)(lambda original, *args: original(*args).flatten(0, -2))

    @around(OPERATOR)
    def _(original, layer, rows, *args, **kwargs):
        return original(layer, rows.flatten(0, -2) if "Norm" in type(layer).__name__ else rows, *args, **kwargs)


@fault(
    "empty-launch-raises",
    *(f"kernel.empty-{name}" for name in ("norm", "activation", "rotary", "linear", "vocabulary")),
)
def empty_launch_raises():
    """A kernel is launched on a grid of no rows."""

    def launched(original, *args, **kwargs):
        if any(getattr(each, "shape", [1])[0] == 0 for each in args):
            raise RuntimeError("planted: invalid configuration argument")
        return original(*args, **kwargs)

    for target in (
        OPERATOR,
        PRODUCT,
        "vllm.model_executor.layers.vocab_parallel_embedding:UnquantizedEmbeddingMethod.apply",
    ):
        around(target)(launched)


@fault("long-products-overshoot", "kernel.shapes-linear", "kernel.lora")
def long_products_overshoot():
    """A product over more than 2,048 inputs is too large by a share that grows with their number."""

    @around(PRODUCT)
    def _(original, method, layer, rows, *args):
        return original(method, layer, rows, *args) * (1 + rows.shape[-1] // 2049 / 32)


@fault("vocabulary-tail-lost", "kernel.shapes-vocabulary")
def vocabulary_tail_lost():
    """The logits past the last multiple of 64 are never written."""

    @after("vllm.model_executor.layers.logits_processor:LogitsProcessor._get_logits")
    def _(logits, *args):
        logits[..., logits.shape[-1] // 64 * 64 :] = 0


@fault("wide-fp8-rows-lose-a-scale", "kernel.quantized-fp8")
def wide_fp8_rows_lose_a_scale():
    """Past 4,096 output channels, an 8-bit product is scaled by half."""

    @after(
        "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors:CompressedTensorsLinearMethod.apply"
    )
    def _(product, *args):
        product[..., 4096:] /= 2


@fault("last-head-halved", *(f"kernel.attention-{size}" for size in (64, 80, 96, 128, 256)))
def last_head_halved():
    """With more than four heads, the last one's result is halved in a step with both kinds of row."""

    @after(f"{ATTENTION}.forward")
    def _(output, attention, layer, query, key, value, cache, metadata, *args):
        if attention.num_heads > 4 and metadata and 1 < metadata.max_query_len < len(query):
            output.view(len(output), attention.num_heads, -1)[:, -1] *= 0.5
