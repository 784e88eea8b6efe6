"""Stores a tiny model's weights in a real quantised format.

Scales differ widely between channels, groups and experts, so that a scale which is applied to the wrong one shows.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from vllm_conformance.core.errors import UsageError
from vllm_conformance.models.child.packing import AWQ_ORDER, FP4, FP8_LARGEST, MX_BIAS, MX_GROUP, packed
from vllm_conformance.models.child.weights import noise
from vllm_conformance.models.schemes import stated_group

LINEAR = re.compile(r"(.*\.layers\..*\.(?:\w+_proj|w[123]|fc[12]))\.weight")
FUSED_EXPERTS = re.compile(r".*\.experts\.(gate_up|down)_proj")
# An engine fuses these and then keeps one input scale, so they get the same.
FUSED_WITH = re.compile(r"[qkv]_proj$|(gate|up)_proj$|w[13]$|(?<=experts\.)\d+")
Tensors = dict[str, Any]


@dataclass(frozen=True)
class Projection:
    name: str
    weight: Any
    seed: int

    def drawn(self, purpose: str, shape: Any) -> Any:
        """Evenly from -1 to 1."""
        return torch.erf(noise(self.seed, f"{self.name} {purpose}", shape) / 2**0.5)

    def in_groups(self, size: int) -> Any:
        """Rows by groups by columns, each group with a gain of its own."""
        if self.weight.shape[-1] % size:
            raise UsageError(f"{self.name} has {self.weight.shape[-1]} columns, which groups of {size} do not divide")
        groups = self.weight.unflatten(-1, (-1, size))
        gains = 2 ** (1.5 * self.drawn("gains", (*groups.shape[:-1], 1)))
        of_expert = 2 ** self.drawn("expert", ()) if ".experts." in self.name else 1
        return groups * gains / gains.square().mean().sqrt() * of_expert

    def input_range(self) -> Any:
        """Wide enough for nearly every input, as a calibrated one is."""
        shared = Projection(FUSED_WITH.sub("", self.name), self.weight, self.seed)
        return (24 if self.name.endswith(("down_proj", "w2")) else 8) * 2 ** (shared.drawn("inputs", (1,)) / 2)


def quantized(tensors: Mapping[str, Any], scheme: Mapping[str, Any], seed: int) -> Tensors:
    method = scheme["quant_method"]
    write = {"compressed-tensors": _compressed, "gptq": _gptq, "awq": _awq, "fp8": _fp8, "mxfp4": _mxfp4}[method]
    stored: Tensors = {}
    for name, weight in tensors.items():
        if method == "mxfp4" and FUSED_EXPERTS.fullmatch(name):
            stored |= {
                f"{name}_{part}": each for part, each in write(Projection(name, weight.mT, seed), scheme).items()
            }
        elif method != "mxfp4" and (found := LINEAR.fullmatch(name)):
            stored |= {
                f"{found[1]}.{part}": each for part, each in write(Projection(found[1], weight, seed), scheme).items()
            }
        else:
            stored[name] = weight.bfloat16()
    if stored.keys() == tensors.keys():
        raise UsageError(f"the model has no weight that {method} applies to")
    return {name: tensor.contiguous() for name, tensor in stored.items()}


def _scales(spans: Any, codes: float) -> Any:
    """Each is exact in both 16-bit floats, so that every dtype serves the same model."""
    return (spans / codes).clamp_min(2**-14).bfloat16().float()


def _compressed(matrix: Projection, scheme: Mapping[str, Any]) -> Tensors:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    group = QuantizationScheme.model_validate(stated_group(scheme))
    largest = FP8_LARGEST if group.weights.type == "float" else 2 ** (group.weights.num_bits - 1) - 1
    groups = matrix.in_groups(group.weights.group_size or matrix.weight.shape[1])
    inputs = group.input_activations
    # Where the inputs fill their range, the weights are clipped to fill theirs, so that a narrow accumulator shows.
    spans = groups.abs().amax(-1) * (0.6 if inputs and inputs.dynamic and inputs.type == "int" else 1)
    plain = {"weight": groups.flatten(1), "weight_scale": _scales(spans, largest)}
    stored: Tensors = BaseCompressor.get_value_from_registry(scheme["format"]).compress(plain, group)
    stored["weight_scale"] = stored["weight_scale"].bfloat16()
    if inputs and not inputs.dynamic:
        stored["input_scale"] = _scales(matrix.input_range(), largest).bfloat16()
    return stored


def _gptq(matrix: Projection, scheme: Mapping[str, Any]) -> Tensors:
    groups = matrix.in_groups(scheme["group_size"])
    scales = _scales(groups.abs().amax(-1, keepdim=True), 7.5)
    codes = ((groups / scales).round() + 8).clamp(0, 15).flatten(1)
    columns = torch.arange(codes.shape[1])
    if scheme["desc_act"]:
        # An engine keeps one order for the projections that it fuses.
        columns = noise(matrix.seed, FUSED_WITH.sub("", matrix.name), columns.shape).argsort()
    return {
        "qweight": packed(codes[:, columns], 4).T,
        # The format stores each zero point less one.
        "qzeros": packed(torch.full(scales.shape[:2], 7).T, 4),
        "scales": scales[..., 0].T.half(),
        "g_idx": (columns // scheme["group_size"]).int(),
    }


def _awq(matrix: Projection, scheme: Mapping[str, Any]) -> Tensors:
    groups = matrix.in_groups(scheme["group_size"])
    scales = _scales(groups.abs().amax(-1, keepdim=True), 6)
    zeros = (7.5 + 4 * matrix.drawn("zeros", scales.shape)).round()
    codes = ((groups / scales).round() + zeros).clamp(0, 15).flatten(1)

    def interleaved(values: Any) -> Any:
        return packed(values.T.unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1), 4)

    return {"qweight": interleaved(codes), "qzeros": interleaved(zeros[..., 0]), "scales": scales[..., 0].T.half()}


def _fp8(matrix: Projection, scheme: Mapping[str, Any]) -> Tensors:
    """Powers of two, so that an engine which brings fused projections to one scale loses nothing."""
    rows, columns = scheme.get("weight_block_size") or matrix.weight.shape
    shape = (-(-matrix.weight.shape[0] // rows), -(-matrix.weight.shape[1] // columns))
    headroom = (2.5 * (1 + matrix.drawn("headroom", shape))).floor()
    scales = 2 ** ((matrix.weight.abs().max() / FP8_LARGEST).log2().ceil() + headroom)
    each = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    codes = (matrix.weight / each[: len(matrix.weight), : matrix.weight.shape[1]]).to(torch.float8_e4m3fn)
    if "weight_block_size" in scheme:
        return {"weight": codes, "weight_scale_inv": scales}
    # Nothing clips, so a device that keeps its inputs in 16 bits serves the same model.
    inputs = _scales(8 * matrix.input_range(), FP8_LARGEST)
    return {"weight": codes, "weight_scale": scales.reshape(()), "input_scale": inputs.reshape(())}


def _mxfp4(matrix: Projection, scheme: Mapping[str, Any]) -> Tensors:
    groups = matrix.in_groups(MX_GROUP)
    exponents = (groups.abs().amax(-1, keepdim=True) / FP4.max()).clamp_min(2**-14).log2().ceil()
    codes = ((groups / 2**exponents).unsqueeze(-1) - FP4).abs().argmin(-1)
    return {"blocks": packed(codes, 4, torch.uint8), "scales": (exponents[..., 0] + MX_BIAS).to(torch.uint8)}
