import json
import sys
from types import SimpleNamespace

import pytest

from tests.probe_doubles import install, install_torch, install_vllm
from vllm_conformance.probes import Compilation
from vllm_conformance.probes.triton_jit import TritonJit

KERNEL_MODULE = "vllm_conformance.probes.triton_kernel"


@pytest.fixture(params=["with-knobs", "before-knobs"])
def triton(request, monkeypatch):
    class JITFunction:
        compiled_hook = None

        def __init__(self, function):
            self.function, self.cache = function, set()

        def __getitem__(self, grid):
            return self.run

        def run(self, *args, **constants):
            key = repr(constants)
            if key not in self.cache:
                self.cache.add(key)
                if hook := getattr(*module.slot):
                    jit.serialize_specialization_data(constants)
                    hook(key=key, repr="", fn=SimpleNamespace(name=self.function.__name__), compile={})
            self.function(*args, **constants)

    module = install(monkeypatch, "triton", jit=JITFunction, JITFunction=JITFunction)
    module.slot = JITFunction, "compiled_hook"
    if request.param == "with-knobs":
        module.knobs = SimpleNamespace(runtime=SimpleNamespace(jit_post_compile_hook=None))
        module.slot = module.knobs.runtime, "jit_post_compile_hook"
    module.stored = []
    install(monkeypatch, "triton.language", tensor=object, store=lambda to, _: module.stored.append(to))
    install(monkeypatch, "triton.runtime")
    jit = install(monkeypatch, "triton.runtime.jit", serialize_specialization_data=json.dumps)
    install_vllm(monkeypatch, "cuda", has_triton=True)
    install_torch(monkeypatch)
    yield module
    sys.modules.pop(KERNEL_MODULE, None)


def worker(enforce_eager=False):
    return SimpleNamespace(vllm_config=SimpleNamespace(model_config=SimpleNamespace(enforce_eager=enforce_eager)))


def test_it_is_off_where_vllm_itself_forces_eager_and_so_skips_warmup(triton):
    assert (TritonJit(worker()).applies(), TritonJit(worker(enforce_eager=True)).applies()) == (True, False)


def penalties(block):
    pass


def test_each_new_specialisation_is_reported_once(triton):
    kernel = triton.jit(penalties)[(1,)]
    kernel(block=16)
    probe = TritonJit(worker())

    for block in (16, 32, 32):
        kernel(block=block)

    assert probe.compilations() == [Compilation("penalties", "{'block': 32}")]
    assert probe.compilations() == []


def test_an_earlier_hook_hears_the_engines_kernels_but_not_the_probes(triton):
    heard = []
    setattr(*triton.slot, lambda **event: heard.append(event["fn"].name))
    probe = TritonJit(worker())

    probe.provoke()
    triton.jit(penalties)[(1,)](block=16)

    assert heard == ["penalties"]


def test_it_sees_its_own_kernel_every_time(triton):
    probe = TritonJit(worker())
    for _ in range(2):
        probe.provoke()
        assert [found.function for found in probe.compilations()] == ["conformance_canary"]
    assert [target.device for target in triton.stored] == ["cuda", "cuda"]


def test_watching_does_not_break_a_kernel_whose_constants_are_not_json(triton):
    probe = TritonJit(worker())
    triton.jit(penalties)[(1,)](block=object())
    assert len(probe.compilations()) == 1


def test_it_leaves_triton_alone_where_vllm_has_disabled_it(triton, monkeypatch):
    install_vllm(monkeypatch, "cpu", has_triton=False)
    assert not TritonJit(worker()).applies()
    assert getattr(*triton.slot) is None
