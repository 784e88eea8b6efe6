"""The quantisation schemes that a recipe can name, each as the `quantization_config` of a real checkpoint."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

# Routers and the head stay in 16 bits, as they do in published checkpoints.
UNQUANTIZED = ("lm_head", "proj_out", r"re:.*\.(gate|router)$")


def _compressed(form: str, weights: dict[str, Any], inputs: dict[str, Any] | None = None) -> dict[str, Any]:
    return {
        "quant_method": "compressed-tensors",
        "format": form,
        "quantization_status": "compressed",
        "ignore": list(UNQUANTIZED),
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}},
    }


def _values(kind: str, bits: int, strategy: str, **more: Any) -> dict[str, Any]:
    return {"type": kind, "num_bits": bits, "strategy": strategy, "symmetric": True, "dynamic": False, **more}


_INT8, _FP8 = _values("int", 8, "channel"), _values("float", 8, "channel")
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True}

SCHEMES: dict[str, dict[str, Any]] = {
    "w8a8-static": _compressed("int-quantized", _INT8, _values("int", 8, "tensor")),
    "w8a8-dynamic": _compressed("int-quantized", _INT8, _values("int", 8, "token", dynamic=True)),
    "w4a16": _compressed("pack-quantized", _values("int", 4, "group", group_size=64)),
    "fp8-channel": _compressed("float-quantized", _FP8, _values("float", 8, "token", dynamic=True)),
    "gptq": _GPTQ | {"desc_act": False},
    "gptq-act-order": _GPTQ | {"desc_act": True},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"},
    "fp8-tensor": {"quant_method": "fp8", "activation_scheme": "static"},
    "fp8-block": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "mxfp4": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
    },
}


def left_unquantized(tensors: Iterable[str]) -> list[str]:
    modules = (name.removesuffix(".weight") for name in tensors)
    return [name for name in modules if any(re.fullmatch(each.removeprefix("re:"), name) for each in UNQUANTIZED)]


def stated_group(scheme: Mapping[str, Any]) -> Mapping[str, Any]:
    """What compressed-tensors says of the weights and the inputs; empty for any other method."""
    groups: list[Mapping[str, Any]] = [*scheme.get("config_groups", {}).values(), {}]
    return groups[0]
