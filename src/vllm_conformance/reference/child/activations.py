"""Rounds the inputs of a model's quantised layers as its scheme does."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from vllm_conformance.models.child.packing import FP8_LARGEST
from vllm_conformance.models.schemes import stated_group

# A layer's number and a projection's name find a weight, whatever Transformers calls the modules around it.
PLACE = re.compile(r".*?\.(?P<layer>\d+)\.(?:.*\.)?(?P<projection>\w+)")
OF_EXPERTS = {**dict.fromkeys(("w1", "w3", "gate_proj", "up_proj"), "gate_up_proj"), "w2": "down_proj"}


@dataclass(frozen=True)
class InputRounding:
    to_float: bool
    symmetric: bool = True
    # How many neighbouring inputs share a dynamic scale; None for all of a token's.
    group: int | None = None
    scale: float | None = None
    zero: float = 0.0
    # Not the scheme's, but a kernel's own. Kernels differ in how they do it, so it counts as noise.
    by_kernel: bool = False

    def __call__(self, inputs: Any) -> Any:
        values = inputs.float().unflatten(-1, (-1, self.group or inputs.shape[-1]))
        scale, zero = self.scale, self.zero
        if scale is None and self.symmetric:
            scale = values.abs().amax(-1, keepdim=True).clamp_min(1e-10) / (FP8_LARGEST if self.to_float else 127)
        elif scale is None:
            low, high = values.aminmax(dim=-1, keepdim=True)
            scale = (high - low).clamp_min(1e-10) / 255
            zero = (-128 - low / scale).round()
        if self.to_float:
            codes = (values / scale).clamp(-FP8_LARGEST, FP8_LARGEST).to(torch.float8_e4m3fn).float()
        else:
            codes = ((values / scale).round() + zero).clamp(-128, 127) - zero
        return (codes * scale).flatten(-2).to(inputs.dtype)


def input_roundings(scheme: Mapping[str, Any], modules: Mapping[str, Mapping[str, Any]]) -> dict[object, InputRounding]:
    """By place."""
    if scheme["quant_method"] == "fp8":
        dynamic = InputRounding(True, group=scheme.get("weight_block_size", [None])[-1])
    elif inputs := stated_group(scheme).get("input_activations"):
        dynamic = InputRounding(inputs["type"] == "float", inputs.get("symmetric", True), inputs.get("group_size"))
    else:
        dynamic = InputRounding(False, by_kernel=True)
    found: dict[object, InputRounding] = {}
    for name, parts in modules.items():
        rounding = dynamic
        if "input_scale" in parts:
            # Experts share a place, and the widest of their scales.
            scale = max(float(parts["input_scale"].max()), found.get(_place(name), dynamic).scale or 0)
            rounding = replace(dynamic, scale=scale, zero=float(parts.get("input_zero_point", 0)))
        found[_place(name)] = rounding
    return found


def _place(name: str) -> object:
    name = name.removesuffix(".weight")
    if not (found := PLACE.fullmatch(name)):
        return name
    of_expert, projection = ".experts." in name, found["projection"]
    return "vis" in name, found["layer"], of_expert, OF_EXPERTS.get(projection, projection) if of_expert else projection


class RoundInputs(TorchFunctionMode):
    def __init__(self, model: Any, roundings: Mapping[object, InputRounding]) -> None:
        super().__init__()
        self._of_weight = {id(weight): roundings.get(_place(name)) for name, weight in model.named_parameters()}

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.linear:
            inputs, weight, *rest = args
            # An expert's weight is a view of them all.
            if rounding := self._of_weight.get(id(weight if weight._base is None else weight._base)):
                args = (rounding(inputs), weight, *rest)
        return function(*args, **kwargs or {})
