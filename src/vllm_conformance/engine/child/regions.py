"""Gaudi's rule for regional compilation, and a model's layers as that rule sees them."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from torch import nn

# Outside any list of layers, these and their subclasses are regions of their own.
LONE_REGIONS = {"RMSNorm", "VocabParallelEmbedding"}


def unwrapped(module: Any) -> Any:
    return module._modules.get("_orig_mod", module)


def regions(parent: Any, prefix: str = "") -> Iterator[tuple[Any, str, str]]:
    """Each region as its parent, its attribute there and its full name. No region is searched for others."""
    for attribute, child in parent._modules.items():
        if child is None:
            continue
        classes = {cls.__name__ for cls in type(unwrapped(child)).__mro__}
        if isinstance(parent, nn.ModuleList) or classes & LONE_REGIONS:
            yield parent, attribute, prefix + attribute
        else:
            yield from regions(unwrapped(child), f"{prefix}{attribute}.")


def wrap(model: Any) -> None:
    for parent, attribute, _ in list(regions(unwrapped(model))):
        module = parent._modules[attribute]
        if module is unwrapped(module):  # A list that two parents share is met twice.
            setattr(parent, attribute, torch.compile(module, dynamic=True))


def layers(model: Any) -> dict[str, Any]:
    """The members of the model's layer lists, unwrapped, each under the first of its names."""
    names: dict[Any, str] = {}
    for parent, attribute, name in regions(unwrapped(model)):
        if isinstance(parent, nn.ModuleList):
            names.setdefault(unwrapped(parent._modules[attribute]), name)
    return {name: layer for layer, name in names.items()}


def forward_code(layer: Any) -> CodeType:
    code: CodeType = inspect.unwrap(type(layer).forward).__code__
    return code


def structure(layer: Any) -> str:
    """Layers that borrow another's keys and values are alike only if they borrow the same."""
    parts = [(type(each).__name__, getattr(each, "kv_sharing_target_layer_name", None)) for each in layer.modules()]
    return str([*parts, *(tuple(weight.shape) for weight in layer.parameters())])


def source_files(model: Any) -> tuple[str, ...]:
    """Of each module's class and its bases, and of any `forward` that a plugin has patched in."""
    classes = {cls for module in model.modules() for cls in type(module).__mro__}
    forwards = (inspect.unwrap(vars(cls)["forward"]) for cls in classes if "forward" in vars(cls))
    owners = {*(cls.__module__ for cls in classes), *(str(getattr(forward, "__module__", "")) for forward in forwards)}
    files = (getattr(sys.modules.get(owner), "__file__", None) for owner in owners if not owner.startswith("torch."))
    return tuple(sorted(file for file in files if file and file.endswith(".py")))
