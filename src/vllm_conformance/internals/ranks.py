"""Reads what a booted worker and its model have become."""

from __future__ import annotations

import contextlib
import re
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_leaves
from vllm.compilation.counter import compilation_counter
from vllm.distributed import parallel_state

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.worker.worker_base import WorkerBase


def number_of(worker: WorkerBase) -> int:
    return int(worker.rank)


def config_of(worker: WorkerBase) -> VllmConfig | None:
    return getattr(worker, "vllm_config", None)


def runner_of(worker: WorkerBase) -> Any:
    return getattr(worker, "model_runner", None)


def model_of(worker: WorkerBase) -> Any:
    """vLLM asks every worker for `get_model`, and some plugins leave it out."""
    for owner in (worker, runner_of(worker)):
        with contextlib.suppress(AttributeError, NotImplementedError):
            return owner.get_model()
    return worker.model_runner.model


def language_model(model: Any) -> Any:
    with contextlib.suppress(AttributeError, NotImplementedError):
        return model.get_language_model()
    return model


def step_inputs(arguments: dict[str, Any]) -> dict[str, Any]:
    """The tokens and their positions, from the keywords with which a runner calls the model."""
    return {name: arguments.get(name) for name in ("input_ids", "positions")}


def fused_names(module: Any) -> dict[str, list[str]]:
    return getattr(module, "packed_modules_mapping", None) or {}


def compiled_models_saved_and_loaded() -> tuple[int, int]:
    counter = compilation_counter
    if counter.num_aot_compiles or counter.num_aot_artifacts_loaded:
        return counter.num_aot_artifacts_saved, counter.num_aot_artifacts_loaded
    # Without ahead-of-time compilation, vLLM caches each piece of a model.
    return counter.num_compiled_artifacts_saved, counter.num_compiled_artifacts_loaded


def declines_compile_cache(model: Any) -> bool:
    """As the Transformers backend does from 0.35 on."""
    return any(vars(module).get("_allow_aot_compile") is False for module in model.modules())


def compiled_modules(model: Any) -> int:
    return sum(vars(module).get("do_not_compile") is False for module in model.modules())


def quantized_kernels(model: Any) -> tuple[str, ...]:
    names = set()
    for layer in model.modules():
        method = getattr(layer, "quant_method", None)
        if method is not None and not re.search("Unquantized|KVCache", type(method).__name__):
            owner = getattr(layer, "scheme", None) or method
            parts = {type(part).__name__ for part in vars(owner).values()}
            names |= {type(owner).__name__, *(name for name in parts if name.endswith("Kernel"))}
    return tuple(sorted(names))


def tensor_parallel_size() -> int | None:
    """Of this rank's group; None in a worker that has set up no group."""
    try:
        return int(parallel_state.get_tensor_model_parallel_world_size())
    except AssertionError:
        return None


def other_groups(model: Any) -> dict[str, int]:
    """Experts are read from the layers, as their group exists whether or not it is used."""
    sizes = {}
    for kind, short in (("pipeline", "pp"), ("decode-context", "dcp"), ("prefill-context", "pcp")):
        with contextlib.suppress(AssertionError, AttributeError):
            sizes[kind] = int(getattr(parallel_state, f"get_{short}_group")().world_size)
    if experts := [layer.moe_config.ep_size for layer in model.modules() if hasattr(layer, "moe_config")]:
        sizes["expert"] = int(min(experts))
    return sizes


def custom_ops(worker: WorkerBase) -> tuple[str, ...]:
    config = config_of(worker)
    return tuple(config.compilation_config.enabled_custom_ops) if config else ()


def is_custom_op(module: Any) -> bool:
    return hasattr(module, "_forward_method")


def choice_of(module: Any) -> Any:
    """The method or class that does a layer's work, where the platform chooses it."""
    if is_custom_op(module):
        return module._forward_method
    owners = (module, getattr(module, "routed_experts", None))
    chosen = (getattr(owner, name, None) for owner in owners for name in ("impl", "scheme", "quant_method"))
    return next((type(each) for each in chosen if each is not None), None)


def is_native(choice: Any) -> bool:
    return getattr(choice, "__name__", "") == "forward_native"


def operator_of(module: Any) -> str:
    choice = choice_of(module) or type(module)
    return str(getattr(choice, "__qualname__", choice))


def rounds_inputs(model: Any) -> bool:
    """Whether a quantised layer is blind to inputs that 8 bits cannot hold beside the largest."""
    for layer in model.modules():
        if quantized_kernels(layer) and hasattr(layer, "input_size_per_partition"):
            inputs = torch.zeros(2, layer.input_size_per_partition, dtype=layer.params_dtype)
            inputs[1], inputs[:, 0] = 1 / 300, 1
            with torch.inference_mode():
                if torch.equal(*layer.quant_method.apply(layer, inputs)):
                    return True
    return False


def attention_backends(worker: WorkerBase) -> tuple[str, ...]:
    names = set()
    for layer in _stateful_layers(worker):
        with contextlib.suppress(Exception):  # Some layers have no backend, and some backends no name.
            names.add(str(layer.get_attn_backend().get_name()))
    return tuple(sorted(names))


def uses_attention_backend(worker: WorkerBase, name: str) -> bool:
    """A backend's own name need not be the one that selects it, so its class counts too."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    names = set(attention_backends(worker))
    for layer in _stateful_layers(worker):
        with contextlib.suppress(Exception):
            path = AttentionBackendEnum[name.upper()].get_path()
            names |= {name.upper()} if path.endswith(f".{layer.get_attn_backend().__name__}") else set()
    return name.upper() in names


def kv_cache_bytes_per_value(worker: WorkerBase) -> int | None:
    """A layer's cache may be several tensors, of which the largest holds keys or values, not scales."""
    sizes = []
    for layer in _stateful_layers(worker):
        cache = getattr(layer, "kv_cache", None) if hasattr(layer, "kv_cache_dtype") else None
        if tensors := [leaf for leaf in tree_leaves(cache) if torch.is_tensor(leaf) and leaf.numel()]:
            sizes.append(max(tensors, key=torch.numel).element_size())
    return max(sizes, default=None)


def _stateful_layers(worker: WorkerBase) -> list[Any]:
    config = config_of(worker)
    return list(config.compilation_config.static_forward_context.values()) if config else []
