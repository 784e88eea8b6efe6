"""Quantised weights that are read or scaled wrongly."""

from planted_faults.catalogue import fault, harness_plant, variant
from planted_faults.patching import after, after_loading, around, before

INT8 = "vllm.model_executor.kernels.linear.scaled_mm.cpu:CPUInt8ScaledMMLinearKernel"
FOUR_BITS = "vllm.model_executor.kernels.linear.mixed_precision.cpu:CPUWNA16LinearKernel"
STATIC = {"model": "w8a8-static"}
EMULATED = {"control": "4-bit-emulated"}


def emulate_4_bits(mistake=lambda scales, zeros: (scales, zeros)):
    """vLLM's own loader reads the checkpoint. Only the product is done here, as its kernel needs AVX-512."""
    from vllm.model_executor.layers.quantization.utils.quant_utils import unpack_quantized_values_into_int32

    @around(f"{FOUR_BITS}._process_gptq_weights_w4a16")
    def _(original, kernel, layer):
        words, scales, zeros = kernel._get_weight_params(layer)[:3]
        codes = unpack_quantized_values_into_int32(words, kernel.config.weight_type, 0)
        zeros = 8 if zeros is None else unpack_quantized_values_into_int32(zeros, kernel.config.weight_type, 1)
        scales, zeros = mistake(scales.float(), zeros + 0 * scales.float())
        layer.plain = ((codes.unflatten(0, (len(scales), -1)) - zeros[:, None]) * scales[:, None]).flatten(0, 1)

    @around(f"{FOUR_BITS}.apply_weights")
    def _(original, kernel, layer, x, bias=None):
        return (x.float() @ layer.plain + (0 if bias is None else bias)).to(x.dtype)


@harness_plant("4-bit-emulated")
def four_bits_emulated():
    emulate_4_bits()


@harness_plant("int8-exact")
def int8_exact():
    """The integer product in float64, which cannot saturate."""
    import torch

    @before(f"{INT8}.process_weights_after_loading")
    def _(kernel, layer):
        layer.plain = layer.weight.double() * layer.weight_scale.double()

    @around(f"{INT8}.apply_weights")
    def _(original, kernel, layer, x, bias=None):
        scale = x.abs().amax(-1, keepdim=True).double() / 127
        return torch.nn.functional.linear((x / scale).round() * scale, layer.plain).to(x.dtype)


def with_last_group(values, other):
    values[-1] = other
    return values


@variant(
    "last-group-takes-first-scale",
    lambda scales, zeros: (with_last_group(scales, scales[0]), zeros),
    "quantization.parity",
    model="w4a16",
    **EMULATED,
)
@variant(
    "gptq-zero-not-incremented",
    lambda scales, zeros: (scales, zeros - 1),
    "quantization.parity",
    model="gptq",
    **EMULATED,
)
@variant(
    "zero-points-of-next-group",
    lambda scales, zeros: (scales, zeros.roll(1, 0)),
    "quantization.parity",
    model="awq",
    **EMULATED,
)
def groups_misread(mistake):
    """A group of 4-bit weights gets a wrong scale or zero point."""
    emulate_4_bits(mistake)


@fault("last-channels-share-a-scale", "quantization.parity", **STATIC)
def last_channels_share_a_scale():
    """The last 16 output channels all take the scale of the first of them."""

    @before(f"{INT8}.process_weights_after_loading")
    def _(kernel, layer):
        layer.weight_scale.data[-16:] = layer.weight_scale.data[-16].clone()


@fault("row-past-a-tile-unscaled", "quantization.rows", **STATIC)
def row_past_a_tile_unscaled():
    """With one row more than a tile of 32, that row is scaled by half."""

    @after(f"{INT8}.apply_weights")
    def _(output, *args):
        if len(output) == 33:
            output[-1] /= 2


@fault("quantized-layers-report-none", "quantization.in-effect", **STATIC)
def quantized_layers_report_none():
    """The engine's configuration forgets that the checkpoint is quantised."""

    @after_loading
    def _(model):
        from vllm.config import get_current_vllm_config

        get_current_vllm_config().model_config.quantization = None
