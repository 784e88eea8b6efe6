"""An exception in the engine's process is the engine's crash or the suite's error, whichever it really is."""

import math
from types import SimpleNamespace

import pytest

from vllm_conformance.engine.child.blame import crash_or_own_fault
from vllm_conformance.oracle.audit import rms
from vllm_conformance.probes.intercept import Intercepted


def status_of(act, *args):
    with pytest.raises(Exception) as raised:
        act(*args)
    return crash_or_own_fault(raised.value).status


@pytest.mark.parametrize("function", [math.sqrt, lambda value: math.sqrt(value)], ids=["native", "python"])
def test_what_raises_under_an_intercepted_call_is_the_engines_crash(function):
    runtime = SimpleNamespace(replay=function)
    Intercepted(runtime, "replay")
    assert status_of(runtime.replay, -1) == "crash"


def test_a_native_compiler_that_raises_under_a_probe_is_the_engines_crash(monkeypatch):
    compile_fx = pytest.importorskip("torch._inductor.compile_fx")
    from vllm_conformance.probes.inductor import Inductor

    monkeypatch.setattr(compile_fx, "compile_fx", math.sqrt)
    Inductor(worker=None)
    assert status_of(compile_fx.compile_fx, SimpleNamespace(graph=SimpleNamespace(nodes=[]))) == "crash"
    # The probe's own line fails on this one.
    assert status_of(compile_fx.compile_fx, None) == "error"


def test_a_library_that_the_suite_misuses_is_the_suites_error():
    assert status_of(rms, [1.0], [True, False]) == "error"


def test_a_devices_late_error_is_the_engines_crash_wherever_it_surfaces():
    torch = pytest.importorskip("torch")

    class OnAFailedDevice:
        def __array__(self, *args, **kwargs):
            raise torch.AcceleratorError("CUDA error: invalid argument")

    assert status_of(rms, OnAFailedDevice()) == "crash"
