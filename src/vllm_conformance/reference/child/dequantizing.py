"""Reads a quantised checkpoint into the float32 weights that it stands for."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from vllm_conformance.core.errors import UsageError
from vllm_conformance.models.checkpoint import DEQUANTIZED
from vllm_conformance.models.child.packing import AWQ_ORDER, FP4, MX_BIAS, unpacked
from vllm_conformance.models.schemes import stated_group

METHODS = ("compressed-tensors", "gptq", "awq", "fp8", "mxfp4")
COMPRESSED_FORMS = ("int-quantized", "float-quantized", "naive-quantized", "pack-quantized")
# What a quantised module stores in place of its weight.
PARTS = (
    *("qweight", "qzeros", "scales", "g_idx", "weight_packed", "weight_shape", "weight_g_idx", "weight_zero_point"),
    *("weight_scale", "weight_scale_inv", "input_scale", "input_zero_point"),
)
Parts = Mapping[str, Any]


def require_followed(scheme: Parts) -> None:
    method, groups = scheme.get("quant_method"), list(scheme.get("config_groups", {}).values())
    unfollowed = {
        f"{method} quantisation": method not in METHODS,
        f"the {scheme.get('format')} format": groups and scheme.get("format") not in COMPRESSED_FORMS,
        "several schemes in one model": len(groups) > 1,
        "a quantised KV cache": scheme.get("kv_cache_scheme"),
        "rotations": scheme.get("transform_config"),
        f"{scheme.get('bits')}-bit weights": scheme.get("bits", 4) not in (2, 4, 8),
        f"AWQ's {scheme.get('version')} layout": method == "awq" and scheme.get("version", "gemm").lower() != "gemm",
    }
    if what := next((what for what, holds in unfollowed.items() if holds), None):
        raise UsageError(
            f"the suite cannot judge a checkpoint with {what}, which the reference does not follow. "
            f"If only its weights are rounded, save them as plain ones in its subfolder {DEQUANTIZED}/"
        )


def quantized_modules(stored: Parts) -> dict[str, dict[str, Any]]:
    modules: dict[str, dict[str, Any]] = {}
    for name, tensor in stored.items():
        module, _, part = name.rpartition(".")
        if part in PARTS:
            modules.setdefault(module, {"weight": stored.get(f"{module}.weight")})[part] = tensor
    return modules


def dequantized(stored: Parts, scheme: Parts) -> dict[str, Any]:
    tensors = {name: tensor for name, tensor in stored.items() if name.rpartition(".")[2] not in PARTS}
    read = {"gptq": _gptq, "awq": _awq}.get(scheme["quant_method"], _scaled)
    for module, parts in quantized_modules(stored).items():
        tensors[f"{module}.weight"] = read(parts, scheme)
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_proj_blocks")]:
        values, exponents = FP4[unpacked(tensors.pop(f"{name}_blocks"), 4)], tensors.pop(f"{name}_scales")
        tensors[name] = (values * 2 ** (exponents.float() - MX_BIAS).unsqueeze(-1)).flatten(-2).mT
    return {name: tensor.float().contiguous() for name, tensor in tensors.items()}


def _gptq(parts: Parts, scheme: Parts) -> Any:
    bits = scheme["bits"]
    codes = unpacked(parts["qweight"].T, bits).T
    zeros = (unpacked(parts["qzeros"], bits) + (scheme.get("checkpoint_format") != "gptq_v2")) % 2**bits
    groups = parts.get("g_idx", torch.arange(len(codes)) // (len(codes) // len(zeros))).long()
    return ((codes - zeros[groups]) * parts["scales"].float()[groups]).T


def _awq(parts: Parts, scheme: Parts) -> Any:
    order = torch.tensor(AWQ_ORDER).argsort()
    codes, zeros = (unpacked(parts[part], 4).unflatten(1, (-1, 8))[..., order].flatten(1) for part in PARTS[:2])
    groups = torch.arange(len(codes)) // (len(codes) // len(zeros))
    return ((codes - zeros[groups]) * parts["scales"].float()[groups]).T


def _scaled(parts: Parts, scheme: Parts) -> Any:
    """compressed-tensors and fp8: a scale for the tensor, or for each row, group or block."""
    stated = stated_group(scheme).get("weights", {})
    codes, zeros = parts["weight"], parts.get("weight_zero_point")
    if "weight_packed" in parts:
        bits, (rows, columns) = stated["num_bits"], parts["weight_shape"].tolist()
        codes = unpacked(parts["weight_packed"], bits)[:, :columns] - 2 ** (bits - 1)
        zeros = None if zeros is None else unpacked(zeros.T, bits).T[:rows] - 2 ** (bits - 1)
    scales = parts.get("weight_scale", parts.get("weight_scale_inv")).float()
    scales = scales.reshape(-1, 1) if scales.ndim < 2 else scales
    block = scheme.get("weight_block_size") or stated.get("block_structure")
    block = block or [math.ceil(size / count) for size, count in zip(codes.shape, scales.shape, strict=True)]
    row, column = (torch.arange(size) // step for size, step in zip(codes.shape, block, strict=True))
    column = parts["weight_g_idx"].long() if "weight_g_idx" in parts else column
    offsets = 0 if zeros is None else zeros.float().reshape(scales.shape)[row][:, column]
    return (codes.float() - offsets) * scales[row][:, column]
