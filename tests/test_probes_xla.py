from types import SimpleNamespace

import pytest

from tests.probe_doubles import install, install_torch, profiled
from vllm_conformance.probes.xla import JaxXla, TorchXla


def worker_of(plugin, **attributes):
    return type("TPUWorker", (), {"__module__": f"{plugin}.worker.tpu_worker", **attributes})()


@pytest.fixture
def jax(monkeypatch):
    listeners = []

    def jit(function):
        compiled = set()

        def run(operand):
            if operand not in compiled:
                compiled.add(operand)
                for stage in "jaxpr_trace", "jaxpr_to_mlir_module", "backend_compile":
                    for listener in listeners:
                        listener(f"/jax/core/compile/{stage}_duration", 0.5, fun_name=function.__name__)
            return SimpleNamespace(value=function(operand), block_until_ready=lambda: None)

        return run

    module = install(monkeypatch, "jax", jit=jit, config=SimpleNamespace(jax_disable_jit=False))
    install(monkeypatch, "jax.monitoring", register_event_duration_secs_listener=listeners.append)
    return module


@pytest.fixture
def jax_worker(jax):
    def run_model(tokens):
        return tokens * 2

    return worker_of("tpu_inference", model_runner=SimpleNamespace(model_fn=jax.jit(run_model)))


@pytest.fixture
def programs(monkeypatch):
    programs = set()
    tpu = SimpleNamespace(_get_cache_misses=lambda: len(programs))
    install_torch(monkeypatch, lambda shape, device: programs.add((shape, device)), tpu=tpu)
    return programs


def test_each_plugin_has_exactly_one_probe(jax_worker, programs):
    torch_worker = worker_of("vllm_torchtpu")
    assert (JaxXla(jax_worker).applies(), TorchXla(jax_worker).applies()) == (True, False)
    assert (JaxXla(torch_worker).applies(), TorchXla(torch_worker).applies()) == (False, True)


def test_jax_names_each_late_compilation_once(jax_worker):
    jax_worker.model_runner.model_fn(16)
    probe = JaxXla(jax_worker)

    assert [jax_worker.model_runner.model_fn(tokens).value for tokens in (16, 32)] == [32, 64]
    assert [found.function for found in probe.compilations()] == ["run_model"]
    assert probe.compilations() == []


def test_jax_gives_the_shapes_and_the_caller(jax_worker):
    probe = JaxXla(jax_worker)
    weight, tokens = (SimpleNamespace(dtype=dtype, shape=shape) for dtype, shape in (("bf16", (8, 8)), ("i32", (16,))))
    global_in_avals = (weight, weight, tokens)  # noqa: F841  As the frame of JAX that compiles names them.
    jax_worker.model_runner.model_fn(16)

    [found] = probe.compilations()
    assert found.cause.startswith("no program for (2 of bf16[8, 8], i32[16])")
    assert found.module.startswith(f"{__name__}.run, line ")


def test_jax_sees_its_own_compilation_every_time(jax_worker):
    probe = JaxXla(jax_worker)
    for _ in range(2):
        probe.provoke()
        assert len(probe.compilations()) == 1


@pytest.mark.parametrize(("disable_jit", "signal"), [(False, 1), (True, 0)])
def test_jax_signals_a_model_call_only_if_it_was_jitted(jax, jax_worker, disable_jit, signal):
    jax.config.jax_disable_jit = disable_jit
    probe = JaxXla(jax_worker)
    jax_worker.model_runner.model_fn(16)

    assert probe.signals(profiled()) == {"jax-model": signal}
    assert probe.signals(profiled()) == {"jax-model": 0}


def test_torch_tpu_reports_misses_after_warmup_its_own_included(programs):
    programs.add("warmup")
    probe = TorchXla(worker_of("vllm_torchtpu"))
    assert probe.compilations() == []

    probe.provoke()
    assert len(probe.compilations()) == 1
    assert [device for _, device in programs - {"warmup"}] == ["tpu"]


def test_torch_tpu_refuses_to_count_across_a_cleared_cache(programs):
    programs.add("warmup")
    probe = TorchXla(worker_of("vllm_torchtpu"))
    programs.clear()
    with pytest.raises(RuntimeError, match="cleared"):
        probe.compilations()


@pytest.mark.parametrize("entered", [0, 2])
def test_torch_tpu_signals_calls_into_vllms_compiled_model(programs, monkeypatch, entered):
    class PiecewiseBackend:
        def __call__(self):
            pass

    install(monkeypatch, "vllm")
    install(monkeypatch, "vllm.compilation")
    install(monkeypatch, "vllm.compilation.piecewise_backend", PiecewiseBackend=PiecewiseBackend)
    calls = profiled(*[PiecewiseBackend()] * entered)

    assert TorchXla(worker_of("vllm_torchtpu")).signals(calls) == {"compiled-model": entered}
