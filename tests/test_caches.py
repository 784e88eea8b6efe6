"""No cache outlives a change in vLLM, a plugin or a recipe, and none hides a late compile."""

from dataclasses import replace
from pathlib import Path

import pytest
from running import LLAMA_EAGER, by_requirement

from vllm_conformance import cli
from vllm_conformance.engine import lab
from vllm_conformance.engine.environment import base_environment, compile_caches
from vllm_conformance.engine.host import Host
from vllm_conformance.models import find_model

pytest.importorskip("transformers")

from vllm_conformance.child.checkpoints import write_tiny
from vllm_conformance.child.stack import source_digest


def test_no_compile_cache_outlives_a_change_of_build(tmp_path, monkeypatch):
    monkeypatch.setenv("VC_CACHE", str(tmp_path / "cache"))

    def inductor(source):
        return compile_caches({"source": source}, tmp_path / source, None)["TORCHINDUCTOR_CACHE_DIR"]

    assert inductor("a") == inductor("a") != inductor("b")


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


def test_a_late_compile_shows_with_warm_caches_and_release_starts_with_empty_ones(tmp_path, monkeypatch):
    was_warm = []

    def noting(*args):
        variables = compile_caches(*args)
        was_warm.append(any(Path(variables["TORCHINDUCTOR_CACHE_DIR"]).rglob("*.so")))
        return variables

    monkeypatch.setattr(lab, "compile_caches", noting)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    late = "recompile.first-logprobs"
    with Host.shared(base_environment(1)):
        for report in (tmp_path / "first", tmp_path / "second"):
            cli.main(["run", *LLAMA_EAGER, f"--check={late}", f"--report={report}"])
            assert "batched_count_greater_than" in by_requirement(report)[late]["message"]
        assert cli.main(["run", *LLAMA_EAGER, "--profile=release", "--dtype=bfloat16", "--check=mode.dtype"]) == 0
    assert was_warm[1:] == [True, False]
