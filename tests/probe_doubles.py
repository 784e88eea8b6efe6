"""Doubles of the runtimes that probes watch. They test the probes, and say nothing about any hardware."""

import cProfile
import sys
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace

from vllm_conformance.probes import Calls


def install(monkeypatch, name, **attributes):
    """Make `name` importable, as a module with these attributes. Install a package before its modules."""
    module = ModuleType(name)
    vars(module).update(attributes)
    monkeypatch.setitem(sys.modules, name, module)
    package, _, child = name.rpartition(".")
    if package:
        setattr(sys.modules[package], child, module)
    return module


def install_vllm(monkeypatch, device_type, has_triton=False):
    install(monkeypatch, "vllm")
    install(monkeypatch, "vllm.platforms", current_platform=SimpleNamespace(device_type=device_type))
    install(monkeypatch, "vllm.triton_utils", HAS_TRITON=has_triton)


def install_torch(monkeypatch, on_result=lambda shape, device: None, **attributes):
    """A torch whose tensors call `on_result` when the result of an operation is read."""

    class Tensor:
        def __init__(self, *shape, device="cpu", computed=False):
            self.shape, self.device, self.computed = shape, device, computed

        def to(self, device):
            return Tensor(*self.shape, device=device)

        def _operate(self, other=None, dim=None):
            return Tensor(*self.shape, device=self.device, computed=True)

        __add__ = __mul__ = sum = _operate

        def cpu(self):
            if self.computed:
                on_result(self.shape, self.device)

    @contextmanager
    def inference_mode():
        torch.in_inference_mode = True
        yield
        torch.in_inference_mode = False

    torch = install(monkeypatch, "torch", ones=Tensor, zeros=Tensor, in_inference_mode=False, **attributes)
    torch.inference_mode = inference_mode
    return torch


def graph_runtime(class_name, **attributes):
    """The graph class and capture context that torch.cuda, torch.xpu, torch.npu and Habana's hpu share."""

    def capture_begin(self):
        if not sys.modules["torch"].in_inference_mode:
            raise RuntimeError("an inference tensor was updated outside inference mode")
        self.state = "capturing"

    def capture_end(self):
        self.state = "captured"

    def replay(self):
        pass

    @contextmanager
    def graph(instance):
        instance.capture_begin()
        yield
        instance.capture_end()

    methods = {"capture_begin": capture_begin, "capture_end": capture_end, "replay": replay}
    members = {class_name: type(class_name, (), methods), "graph": graph, "synchronize": lambda: None}
    return SimpleNamespace(**members | attributes)


def profiled(*functions):
    """The calls that one engine step would show, had it called these functions."""
    profile = cProfile.Profile()
    for function in functions:
        profile.runcall(function)
    return Calls({entry.code: entry.callcount for entry in profile.getstats()})
