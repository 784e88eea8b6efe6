import json
import os
import subprocess
import sys
from dataclasses import replace
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

from vllm_conformance import backends
from vllm_conformance.backends import BUILT_IN, GROUP, Fallback, Limits, Proof, backend_for, known_backends
from vllm_conformance.backends.generic import GENERIC
from vllm_conformance.core.errors import UsageError
from vllm_conformance.probes import Probe

ROOT = Path(__file__).parents[1]
BASES = ["vllm.platforms.interface.Platform", "builtins.object"]
CPU = "vllm.platforms.cpu.CpuPlatform"
CUDA = "vllm.platforms.cuda.CudaPlatformBase"

ACME = replace(GENERIC, name="acme", platforms=("acme.AcmePlatform",))
VENDORS_HPU = replace(GENERIC, name="hpu")

built_in = pytest.mark.parametrize("backend", [known_backends()[name] for name in BUILT_IN], ids=list(BUILT_IN))


@pytest.fixture
def install_entry_points(monkeypatch):
    def install(*pairs):
        points = [EntryPoint(name, target, GROUP) for name, target in pairs]
        monkeypatch.setattr(backends, "entry_points", lambda group: points)
        known_backends.cache_clear()

    yield install
    known_backends.cache_clear()


@pytest.mark.parametrize(
    ("classes", "name"),
    [
        ([CPU], "cpu"),
        (["vllm.platforms.zen_cpu.ZenCpuPlatform", CPU], "cpu"),
        (["vllm.platforms.cuda.NvmlCudaPlatform", CUDA], "cuda"),
        (["vllm.platforms.cuda.NonNvmlCudaPlatform", CUDA], "cuda"),
        (["vllm.platforms.rocm.RocmPlatform"], "rocm"),
        (["vllm.platforms.xpu.XPUPlatform"], "xpu"),
        (["vllm.platforms.xpu.ZeXPUPlatform", "vllm.platforms.xpu.XPUPlatformBase"], "xpu"),
        (["vllm_gaudi.platform.HpuPlatform"], "hpu"),
        (["tpu_inference.platforms.tpu_platform.TpuPlatform"], "tpu"),
        (["vllm_torchtpu.platforms.tpu_platform.TpuPlatform"], "tpu"),
        (["vllm_tt_plugin.platform.TTPlatform"], "tt"),
        (["vllm_ascend.platform.NPUPlatform"], "npu"),
        (["sendnn_inference.platform.SpyrePlatform"], "spyre"),
        (["vllm_spyre.platform.SpyrePlatform"], "generic"),
        (["vllm_tt.platform.TTPlatform"], "generic"),
        (["vllm_other.OtherPlatform", CPU], "generic"),
        (["other.OtherPlatform", "vllm.platforms.cuda.NvmlCudaPlatform", CUDA], "generic"),
        (["other.OtherPlatform", "vllm_ascend.platform.NPUPlatform"], "generic"),
    ],
)
def test_a_platform_gets_its_own_declaration_or_the_generic_one(classes, name):
    assert backend_for([*classes, *BASES]).name == name


@pytest.mark.parametrize("classes", [[], ["vllm.platforms.interface.UnspecifiedPlatform", *BASES]])
def test_no_platform_has_no_backend(classes):
    assert backend_for(classes) is None


def test_a_declared_subclass_of_a_built_in_platform_is_the_vendors(install_entry_points):
    install_entry_points(("acme", f"{__name__}:ACME"))
    assert backend_for(["acme.AcmePlatform", CPU, *BASES]) is ACME


@pytest.mark.parametrize("order", [1, -1])
def test_a_vendors_declaration_replaces_the_built_in_one(install_entry_points, order):
    install_entry_points(*[("hpu", f"{__name__}:VENDORS_HPU"), ("hpu", BUILT_IN["hpu"])][::order])
    assert known_backends()["hpu"] is VENDORS_HPU


@pytest.mark.parametrize("target", ["no_such_module:BACKEND", f"{__name__}:ACME", f"{__name__}:BASES"])
def test_a_bad_entry_point_is_a_usage_error_that_names_it(install_entry_points, target):
    install_entry_points(("broken", target))
    with pytest.raises(UsageError, match="'broken'"):
        known_backends()


def test_a_backend_cannot_excuse_its_default_mode_from_warmup():
    with pytest.raises(ValueError, match="default mode must warm up"):
        replace(known_backends()["hpu"], default_mode="eager")


@pytest.mark.parametrize(
    ("declare", "advice"),
    [
        (lambda: Limits(lacks={"tensor_parallel": "one chip"}), "did you mean 'tensor-parallel'"),
        (lambda: Fallback("encoder_decoder", ("compile",), "eager", "by design"), "did you mean 'encoder-decoder'"),
        (lambda: Proof(("acme-graph",), ("acme-eager", "python-layer")), "did you mean 'python-layers'"),
        (lambda: Proof(("dynamo",), "python-layers"), "takes a tuple"),
        (lambda: replace(GENERIC.modes[0], regional="Backend"), "did you mean 'backend'"),
    ],
)
def test_a_misspelt_name_in_a_declaration_is_refused(declare, advice):
    with pytest.raises(ValueError, match=advice):
        declare()


@built_in
def test_it_is_an_entry_point_of_the_package(backend):
    assert f'\n{backend.name} = "{BUILT_IN[backend.name]}"\n' in (ROOT / "pyproject.toml").read_text()


@built_in
def test_its_arguments_are_plain_data(backend):
    for owner in (backend, *backend.modes):
        assert json.loads(json.dumps(owner.engine_args)) == owner.engine_args


@built_in
def test_its_probes_exist(backend):
    for target in {target for owner in (backend, *backend.modes) for target in owner.probes}:
        assert issubclass(EntryPoint("probe", target, GROUP).load(), Probe)


def test_declarations_import_no_runtime():
    script = "import sys, vllm_conformance.backends as b; b.known_backends(); print(*sys.modules)"
    env = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    imported = subprocess.check_output([sys.executable, "-c", script], env=env, text=True).split()
    assert "vllm_conformance.backends.hpu" in imported
    assert not {"vllm", "torch", "triton", "jax", "numpy"} & set(imported)


@built_in
def test_an_extension_may_keep_only_one_mode(backend):
    for mode in (mode for mode in backend.modes if not mode.no_warmup):
        acme = backend.extended("acme", modes=(mode,), default_mode=mode.name, baseline=None)
        for trait in {fallback.trait for fallback in backend.fallbacks}:
            inherited, own = backend.fallback(mode, [trait]), acme.fallback(mode, [trait])
            assert (own and acme.served_as(own)) == (inherited and backend.served_as(inherited))
