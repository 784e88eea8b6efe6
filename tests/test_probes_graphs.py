import pytest

from tests.probe_doubles import graph_runtime, install_torch, install_vllm, profiled
from vllm_conformance.probes.graphs import DeviceGraphs


@pytest.fixture(params=[("cuda", "CUDAGraph"), ("xpu", "XPUGraph"), ("npu", "NPUGraph")], ids=lambda p: p[0])
def graph_class(request, monkeypatch):
    device_type, class_name = request.param
    runtime = graph_runtime(class_name)
    install_vllm(monkeypatch, device_type)
    install_torch(monkeypatch, **{device_type: runtime})
    return getattr(runtime, class_name)


def capture(graph_class):
    import torch

    graph = graph_class()
    with torch.inference_mode():
        graph.capture_begin()
    return graph


def test_only_captures_after_warmup_are_reported_and_only_once(graph_class):
    capture(graph_class)
    probe = DeviceGraphs(None)
    assert probe.compilations() == []

    assert capture(graph_class).state == "capturing"
    assert [found.function for found in probe.compilations()] == [graph_class.__name__]
    assert probe.compilations() == []


def test_it_sees_its_own_capture(graph_class):
    probe = DeviceGraphs(None)
    probe.provoke()
    assert len(probe.compilations()) == 1


@pytest.mark.parametrize(("replays", "whole", "pieces"), [(0, 0, 0), (1, 1, 0), (4, 0, 4)])
def test_replays_bound_before_the_probe_are_told_apart(graph_class, replays, whole, pieces):
    replay = capture(graph_class).replay
    signals = DeviceGraphs(None).signals(profiled(*[replay] * replays))
    assert signals == {"whole-graph": whole, "graph-pieces": pieces}


def test_it_does_not_apply_to_a_device_without_graphs(monkeypatch):
    install_vllm(monkeypatch, "abacus")
    install_torch(monkeypatch)
    assert not DeviceGraphs(None).applies()
