from types import SimpleNamespace

import pytest

from tests.probe_doubles import graph_runtime, install, install_torch, install_vllm, profiled
from vllm_conformance.probes import Compilation
from vllm_conformance.probes.habana import Buckets, HpuGraphs, Recipes


class Bridge:
    """Compiles a recipe for each new shape, and counts it only once the device is synchronised."""

    def __init__(self):
        self.lazy, self.recipes, self.counted, self.torch_compiles = False, set(), 0, []

    def run(self, shape, device):
        assert device == "hpu"
        self.recipes.add(shape)

    def synchronize(self):
        self.counted = len(self.recipes)

    def stats(self):
        return [("TotalNumber", self.counted), ("TotalTime", 0), ("AvgTime", 0)]

    def compile(self, function, backend, dynamic):
        self.torch_compiles.append(backend)
        return function


class Runner:
    def __init__(self):
        self.seen_configs = set()

    def _check_config(self, batch_size, seq_len, num_blocks, attn_metadata, warmup_mode):
        phase = "prompt" if attn_metadata.is_prompt else "decode"
        self.seen_configs.add((phase, batch_size, seq_len, num_blocks))

    def _execute_model_generic(self, batch_size=1):
        self._check_config(batch_size, 1, 72, SimpleNamespace(is_prompt=False), False)


@pytest.fixture
def bridge(monkeypatch):
    bridge = Bridge()
    runtime = graph_runtime("HPUGraph", synchronize=bridge.synchronize)
    runtime.HPUGraph.replayV3 = lambda self: None
    internal = SimpleNamespace(is_lazy=lambda: bridge.lazy)
    install(monkeypatch, "habana_frameworks")
    install(monkeypatch, "habana_frameworks.torch", utils=SimpleNamespace(internal=internal))
    bridge.hpu = install(monkeypatch, "habana_frameworks.torch.hpu", **vars(runtime))
    install(monkeypatch, "habana_frameworks.torch.hpu.metrics", metric_global={"graph_compilation": bridge}.get)
    install_torch(monkeypatch, bridge.run, compile=bridge.compile)
    install_vllm(monkeypatch, "hpu")
    return bridge


@pytest.fixture
def worker():
    return SimpleNamespace(model_runner=Runner())


def test_recipes_after_warmup_are_reported_once(bridge, worker):
    bridge.run((1,), "hpu")
    probe = Recipes(worker)
    for shape in (1,), (2,), (3,):
        bridge.run(shape, "hpu")

    assert len(probe.compilations()) == 2
    assert probe.compilations() == []


@pytest.mark.parametrize(("lazy", "torch_compiles"), [(False, ["hpu_backend"]), (True, [])])
def test_a_recipe_is_provoked_the_way_that_the_bridge_compiles(bridge, worker, lazy, torch_compiles):
    bridge.lazy = lazy
    probe = Recipes(worker)
    probe.provoke()

    assert len(probe.compilations()) == 1
    assert bridge.torch_compiles == torch_compiles


@pytest.mark.parametrize(("lazy", "forwards", "signal"), [(True, 2, 2), (True, 0, 0), (False, 2, 0)])
def test_the_lazy_signal_needs_both_the_bridge_and_a_forward_pass(bridge, worker, lazy, forwards, signal):
    bridge.lazy = lazy
    calls = profiled(*[worker.model_runner._execute_model_generic] * forwards)
    assert Recipes(worker).signals(calls) == {"hpu-lazy": signal}


def test_a_bucket_that_warmup_missed_is_named(worker):
    worker.model_runner._execute_model_generic(8)
    probe = Buckets(worker)
    for batch_size in (8, 65):
        worker.model_runner._execute_model_generic(batch_size)

    missed = Compilation("decode bucket", "batch 65, query 1, blocks 72 was not warmed up")
    assert probe.compilations() == [missed]
    assert probe.compilations() == []


def test_a_bucket_miss_is_provoked_every_time(worker):
    probe = Buckets(worker)
    for _ in range(2):
        probe.provoke()
        assert len(probe.compilations()) == 1


def test_hpu_graphs_are_seen_captured_and_replayed(bridge, worker):
    probe = HpuGraphs(worker)
    probe.provoke()

    assert [found.function for found in probe.compilations()] == ["HPUGraph"]
    assert probe.signals(profiled(bridge.hpu.HPUGraph().replayV3))["whole-graph"] == 1
