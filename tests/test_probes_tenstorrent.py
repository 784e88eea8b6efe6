from types import SimpleNamespace

import pytest

from tests.probe_doubles import install, install_torch, profiled
from vllm_conformance.probes.tenstorrent import Programs


class Mesh:
    def __init__(self, *submeshes):
        self.programs, self.tensors, self.submeshes = set(), [], submeshes

    def num_program_cache_entries(self):
        return len(self.programs)

    def get_submeshes(self):
        return list(self.submeshes)

    def allocate(self, shape):
        self.tensors.append(SimpleNamespace(shape=shape, mesh=self))
        return self.tensors[-1]


@pytest.fixture
def ttnn(monkeypatch):
    def from_torch(tensor, *, dtype, layout, device, mesh_mapper):
        assert all(size % 32 == 0 for size in tensor.shape[-2:])
        return device.allocate(tensor.shape)

    def atan(tensor):
        tensor.mesh.programs.add(("atan", tensor.shape))
        return tensor.mesh.allocate(tensor.shape)

    install_torch(monkeypatch)
    return install(
        monkeypatch,
        "ttnn",
        bfloat16="bfloat16",
        TILE_LAYOUT="tile",
        ReplicateTensorToMesh=lambda mesh: mesh,
        from_torch=from_torch,
        atan=atan,
        deallocate=lambda tensor: tensor.mesh.tensors.remove(tensor),
        synchronize_device=lambda mesh: None,
        begin_trace_capture=lambda mesh, cq_id: "trace id",
        execute_trace=lambda mesh, trace_id, cq_id, blocking: None,
    )


@pytest.fixture
def worker(ttnn):
    mesh = Mesh(Mesh())
    mesh.programs.add("warmup")

    class Generator:
        def decode_forward(self, enable_trace):
            if enable_trace:
                ttnn.execute_trace(mesh, "trace id", cq_id=0, blocking=False)

        prefill_forward = decode_forward

    return SimpleNamespace(mesh_device=mesh, model_runner=SimpleNamespace(model=Generator()))


def test_late_programs_on_any_mesh_and_late_traces_are_reported_once(ttnn, worker):
    probe = Programs(worker)
    worker.mesh_device.submeshes[0].programs.add("late")
    assert ttnn.begin_trace_capture(worker.mesh_device, cq_id=0) == "trace id"

    assert [found.function for found in probe.compilations()] == ["ttnn program", "ttnn trace"]
    assert probe.compilations() == []


def test_it_sees_its_own_program_and_leaves_no_tensor_behind(worker):
    probe = Programs(worker)
    for _ in range(2):
        probe.provoke()
        assert len(probe.compilations()) == 1
    assert worker.mesh_device.tensors == []


def test_it_refuses_to_count_across_a_cleared_cache(worker):
    probe = Programs(worker)
    worker.mesh_device.programs.clear()
    with pytest.raises(RuntimeError, match="cleared"):
        probe.compilations()


@pytest.mark.parametrize("forward", ["prefill_forward", "decode_forward"])
@pytest.mark.parametrize("traced", [False, True])
def test_a_step_is_traced_or_untraced_and_an_idle_one_is_neither(worker, forward, traced):
    probe = Programs(worker)
    getattr(worker.model_runner.model, forward)(enable_trace=traced)

    assert probe.signals(profiled()) == {"tt-trace": int(traced), "tt-untraced": int(not traced)}
    assert probe.signals(profiled()) == {"tt-trace": 0, "tt-untraced": 0}
