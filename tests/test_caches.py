"""No cache outlives a change in vLLM, a plugin or a recipe, and none hides a late compile."""

import importlib
import os
import shutil
import sys
import time
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
from running import LLAMA_EAGER, PLANTED, by_requirement

from vllm_conformance import cli
from vllm_conformance.backends.cpu import CPU
from vllm_conformance.core.digests import source_digest
from vllm_conformance.engine import build_caches
from vllm_conformance.engine.build_caches import CompileCaches
from vllm_conformance.engine.environment import base_environment, graph_tag
from vllm_conformance.models.catalogue import find_model
from vllm_conformance.pool.host import Host
from vllm_conformance.process.progress import patiently

pytest.importorskip("transformers")
sys.path.insert(0, str(PLANTED))

from trials import bench, trial

from vllm_conformance.models.child.checkpoints import write_tiny


def compile_caches(*args):
    caches = CompileCaches()
    variables = caches.variables(*args)
    caches.release()
    return variables


def test_no_graph_outlives_a_change_of_build(tmp_path, monkeypatch):
    monkeypatch.setenv("VC_CACHE", str(tmp_path / "cache"))

    def inductor(source):
        return compile_caches({"source": source}, tmp_path / source, None)["TORCHINDUCTOR_CACHE_DIR"]

    assert inductor("a") == inductor("a") != inductor("b")


def test_kernels_outlive_a_change_of_vllm_but_not_of_torch_or_the_processor(tmp_path, monkeypatch):
    monkeypatch.setenv("VC_CACHE", str(tmp_path / "cache"))

    def files(**changed):
        build = {"vllm": "0.30", "vllm-gaudi": "1", "source": "a", "torch": "2.13", "driver": "1"} | changed
        found = compile_caches(build, tmp_path / "vllm", None)
        inductor = Path(found["TORCHINDUCTOR_CACHE_DIR"])
        return inductor / "q6" / "kernel.cpp", Path(found["TRITON_CACHE_DIR"], "kernel"), inductor / "fxgraph"

    def found_by(**changed):
        return [file.exists() for file in files(**changed)]

    for file in files():
        file.touch()
    assert found_by(vllm="0.32", source="b") == [True, True, False]
    assert found_by(torch="2.14") == found_by(driver="2") == [False] * 3
    with monkeypatch.context() as patch:
        patch.setattr(build_caches, "cpu_flags", lambda: {"sse2"})
        assert found_by() == [False] * 3
    shutil.rmtree(tmp_path / "cache" / "kernels")
    assert files()[0].parent.is_dir()


def test_a_new_build_deletes_only_the_builds_unused_for_a_week(tmp_path, monkeypatch):
    monkeypatch.setenv("VC_CACHE", str(tmp_path / "cache"))

    def boot(source):
        return Path(compile_caches({"source": source}, tmp_path / source, None)["TORCHINDUCTOR_CACHE_DIR"]).parent

    idle, recent, used_again = map(boot, ("idle", "recent", "used again"))
    (not_ours := idle.with_name("nightly")).mkdir()
    (not_ours / "modelinfos").mkdir()
    for folder, days in ((idle, 8), (recent, 6), (used_again, 8), (not_ours, 8)):
        os.utime(folder, (time.time() - days * 24 * 3600,) * 2)
    boot("used again")
    assert idle.exists()
    new = boot("new")
    assert set(new.parent.iterdir()) == {recent, used_again, not_ours, new}


@pytest.mark.parametrize("file", ["layers/attention.py", "kernels.so"])
def test_a_patch_under_the_same_version_is_another_build(tmp_path, monkeypatch, file):
    package = tmp_path / "patched_plugin"
    (package / "layers").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / file).write_text("scale = 1")
    monkeypatch.syspath_prepend(tmp_path)
    before = source_digest({package.name})
    assert source_digest({package.name}) == before
    (package / file).write_text("scale = 2")
    assert source_digest({package.name}) != before


def test_a_checkpoint_is_kept_until_its_recipe_or_seed_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("VC_CACHE", str(tmp_path))
    recipe = find_model("mistral").recipe
    weights = write_tiny(recipe, 0) / "model.safetensors"
    written = weights.stat().st_mtime_ns
    assert write_tiny(recipe, 0) == weights.parent
    assert weights.stat().st_mtime_ns == written
    assert write_tiny(replace(recipe, config={"sliding_window": 41}), 0) != weights.parent
    assert (write_tiny(recipe, 1) / weights.name).read_bytes() != weights.read_bytes()


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data[:-1] + b"?", None])
@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_damaged_checkpoint_is_written_again(tmp_path, monkeypatch, name, damage):
    monkeypatch.setenv("VC_CACHE", str(tmp_path))
    file = write_tiny(find_model("llama").recipe, 0) / name
    whole = file.read_bytes()
    file.write_bytes(damage(whole)) if damage else file.unlink()
    assert (write_tiny(find_model("llama").recipe, 0) / name).read_bytes() == whole


def test_a_damaged_or_unfinished_kernel_is_dropped_once_no_run_uses_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VC_CACHE", str(tmp_path / "cache"))
    boot, library, run = ({}, tmp_path / "vllm", None), Path("/bin/sh").read_bytes(), CompileCaches()
    folder = Path(run.variables(*boot)["TORCHINDUCTOR_CACHE_DIR"], "q6")
    (folder / "whole.so").write_bytes(library)
    (folder / "half.so").write_bytes(library[: len(library) // 2])
    compile_caches(*boot)
    assert sorted(os.listdir(folder)) == ["half.so", "whole.so"]
    run.release()
    os.utime(folder / "whole.so", (0, 0))  # As when a CI system restores the cache.
    compile_caches(*boot)
    assert os.listdir(folder) == ["whole.so"]
    (folder / "whole.so").write_bytes(library[:999] + bytes(len(library) - 999))
    compile_caches(*boot)
    assert os.listdir(folder) == []


@pytest.mark.long
def test_a_late_compile_shows_with_warm_caches_and_release_starts_with_empty_ones(tmp_path, monkeypatch):
    was_warm, of_caches = [], CompileCaches.variables

    def noting(*args):
        variables = of_caches(*args)
        was_warm.append(any(Path(variables["TORCHINDUCTOR_CACHE_DIR"]).glob("*/*.so")))
        return variables

    monkeypatch.setattr(CompileCaches, "variables", noting)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    late = "recompile.first-logprobs"
    with Host.shared(base_environment(1)):
        for report in (tmp_path / "first", tmp_path / "second"):
            cli.main(["run", *LLAMA_EAGER, f"--check={late}", f"--report={report}"])
            assert "batched_count_greater_than" in by_requirement(report)[late]["message"]
        assert (
            cli.main(
                [
                    "run",
                    *LLAMA_EAGER,
                    "--profile=release",
                    "--dtype=bfloat16",
                    "--check=mode.dtype",
                    f"--report={tmp_path / 'third'}",
                ]
            )
            == 0
        )
    assert was_warm[1:] == [True, False]


@pytest.mark.long
def test_kept_graphs_and_scores_are_used_and_hide_no_change_that_leaves_the_build_the_same(tmp_path, monkeypatch):
    monkeypatch.setenv("VC_CACHE", str(tmp_path))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    def status_and_kept(planted):
        case = trial(planted, "llama", "compile", ["parity.tokens"])["parity.tokens"]
        kept = (len(list(tmp_path.glob(files))) for files in ("builds/*/inductor/aotautograd/*/*", "scores/*"))
        return case["status"], *kept

    with bench():
        # The fault changes a constant in the traced graph, and no switch tells of it.
        runs = [status_and_kept(planted) for planted in ("", "", "norm-epsilon-default")]
        monkeypatch.setenv("VLLM_A_PLUGINS_SWITCH", "1")
        runs.append(status_and_kept(""))
    assert runs == [("pass", 1, 1), ("pass", 1, 1), ("fail", 2, 2), ("pass", 3, 2)]


def test_no_graph_outlives_a_change_of_switches_or_device():
    def tag(device="EPYC", **variables):
        return graph_tag(variables, device)

    assert tag() == tag(CI_JOB_ID="7", CUDA_VISIBLE_DEVICES="3")
    assert len({tag(), tag("Xeon"), tag(VLLM_PLUGINS=""), tag(TORCHINDUCTOR_FREEZING="1"), tag(PYTHONPATH="mine")}) == 5


@pytest.mark.parametrize("name", ["X_FUSE_PASS", "VLLM_FUSE_PASS", "TORCH_COMPILE_CACHE_KEY_TAG", "BUILD_FUSED_OPS"])
def test_a_switch_of_any_name_counts_for_a_graph(name):
    assert graph_tag({name: "0"}, "EPYC") != graph_tag({name: "1"}, "EPYC")


def test_a_plugin_in_a_zip_file_counts_in_the_build(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "plugin.zip")

    def digest_with(source):
        with zipfile.ZipFile(tmp_path / "plugin.zip", "w") as archive:
            archive.writestr("zipped_plugin/__init__.py", source)
        importlib.invalidate_caches()
        return source_digest({"zipped_plugin"})

    assert digest_with("scale = 1") != digest_with("scale = 2")


def test_a_compiler_that_hangs_is_not_blamed_on_the_engine(tmp_path):
    compiler = tmp_path / "g++"
    compiler.write_text("#!/bin/sh\nsleep 60\n")
    compiler.chmod(0o755)
    host = Host(base_environment(2) | {"CXX": str(compiler)})
    try:
        host.stack(deadline=600)
        assert host.launcher_for(CPU, False, {}, patiently) is not host.bare()
        host.probe_toolchain(str(tmp_path), deadline=2, waiting=patiently)
        assert host.launcher_for(CPU, False, {}, patiently) is host.bare()
    finally:
        host.close()
