"""Stands in for Intel's bridge between torch and a Gaudi card, as far as vllm-gaudi calls it. It has no lazy mode."""

import contextlib
import sys
from types import ModuleType, SimpleNamespace

import torch as pytorch

from habana_frameworks import compiler, device, kernels

GAUDI_2, GAUDI_3 = 2, 3
FREE_AND_TOTAL_BYTES = (2**30, 2**31)


def provide(path, **contents):
    module = ModuleType(f"{__name__}.{path}")
    vars(module).update(contents, __path__=[])
    parent, _, name = module.__name__.rpartition(".")
    setattr(sys.modules[parent], name, module)
    return sys.modules.setdefault(module.__name__, module)


def do_nothing(*args, **kwargs):
    pass


def no_context(*args, **kwargs):
    return contextlib.nullcontext()


class Synchronous:
    """A stream or an event of a device that has always finished."""

    __init__ = record = synchronize = wait = wait_event = wait_stream = do_nothing


provide("torch", torch=pytorch)
provide("torch.core", **dict.fromkeys(("mark_step", "hpu_initialize", "hpu_inference_set_env"), do_nothing))
_hpu = provide(
    "torch.hpu",
    **dict.fromkeys(("_lazy_init", "init", "set_device", "synchronize", "empty_cache"), do_nothing),
    **dict.fromkeys(("manual_seed_all", "set_rng_state"), do_nothing),
    **dict.fromkeys(("Stream", "Event", "current_stream"), Synchronous),
    stream=no_context,
    is_available=lambda: True,
    is_initialized=lambda: True,
    _is_in_bad_fork=lambda: False,
    current_device=lambda: 0,
    device_count=lambda: 2,
    mem_get_info=lambda *args: FREE_AND_TOTAL_BYTES,
    get_rng_state=lambda *args: pytorch.get_rng_state(),
)
provide("torch.hpu.random", manual_seed_all=do_nothing)
provide("torch.hpu.metrics", metric_global=compiler.metric_global, metric_localcontext=compiler.metric_localcontext)
provide("torch.utils")
provide("torch.utils.internal", is_lazy=lambda: False)
provide(
    "torch.utils.experimental",
    synDeviceType=SimpleNamespace(synDeviceGaudi2=GAUDI_2, synDeviceGaudi3=GAUDI_3),
    _get_device_type=lambda: GAUDI_2,
    _data_ptr=pytorch._C.TensorBase.data_ptr,
)
provide("torch.internal")
provide("torch.internal.bridge_config", env_setting=no_context, get_pt_compile_only_mode=lambda: False)
provide("torch.hpex")
provide("torch.hpex.normalization", FusedRMSNorm=kernels.FusedRMSNorm)
provide(
    "torch.hpex.kernels",
    FusedSDPA=kernels.FusedSDPA,
    RotaryPosEmbeddingMode=kernels.RotaryPosEmbeddingMode,
    apply_rotary_pos_emb=kernels.apply_rotary_pos_emb,
)

device.load()
pytorch._register_device_module("hpu", _hpu)
pytorch._dynamo.register_backend(compiler.hpu_backend)
pytorch.distributed.Backend.register_backend("hccl", pytorch.distributed.ProcessGroupGloo, devices=["hpu", "cpu"])
