"""Selectors, profiles and shards. Nothing here boots an engine."""

import sys

import pytest
from running import ROOT, environment, execute, install, run_pytest

from vllm_conformance.cli import main
from vllm_conformance.core.cases import CORE_FAMILIES, FAMILIES, FEATURE_FAMILIES, CaseId
from vllm_conformance.models.catalogue import built_in_models

CPU_MODES = {"eager", "compile", "stock", "regional"}


@pytest.fixture
def listed(capsys):
    def listed(*words):
        assert main(["list", *words]) == 0
        return [CaseId.parse(line) for line in capsys.readouterr().out.splitlines()]

    return listed


@pytest.mark.parametrize(
    ("model", "requirement"),
    [
        ("bert-mean", "pooling.batch"),
        ("clip", "pooling.batch"),
        ("llava", "multimodal.single"),
        ("awq", "quantization.parity"),
    ],
)
def test_smoke_tests_what_a_named_model_is_for(listed, model, requirement):
    assert requirement in {case.requirement for case in listed("--backend=cpu", "--profile=smoke", f"--model={model}")}


def test_smoke_is_llama_in_eager_and_the_default_mode(listed):
    cells = {case.cell for case in listed("--backend=cpu", "--profile=smoke")}
    assert cells == {"cpu/llama/eager/bfloat16", "cpu/llama/compile/bfloat16"}


def test_standard_has_every_model_and_the_features_on_llama(listed):
    cases = listed("--backend=cpu")
    assert len(set(cases)) == len(cases)
    for name, model in built_in_models().items():
        own = [case for case in cases if case.model == name]
        if model.moves_settings:
            assert {(case.mode, case.family) for case in own} == ({("eager", "parity")} if ".moved" in name else set())
            continue
        if model.kinds:
            assert {case.mode for case in own if case.family in model.meant_for} == {"eager", "compile"}
            continue
        if model.focused:
            assert own
            assert {case.family for case in own} <= set(model.meant_for)
            continue
        assert {case.mode for case in own if case.family in CORE_FAMILIES} == (
            CPU_MODES if model.core else CPU_MODES - {"stock"}
        )
        assert {case.family for case in own} == {
            *CORE_FAMILIES,
            *model.meant_for,
            *FEATURE_FAMILIES * (name == "llama"),
        }
    assert {case.family for case in cases} == set(FAMILIES)
    assert {case.mode for case in cases if case.family == "dispatch"} == {"regional"}
    assert sum(model.core for model in built_in_models().values()) == 8


def test_release_holds_standard_and_lifts_its_limits(listed):
    release = listed("--backend=cpu", "--profile=release")
    assert set(listed("--backend=cpu")) < set(release)
    assert {case.dtype for case in release} == {"bfloat16", "float16", "float32"}
    assert {case.family for case in release if case.model == "mistral"} >= set(FEATURE_FAMILIES)
    assert "lora" not in {case.family for case in release if case.model == "bloom"}


def test_selectors_override_the_profile_in_any_letter_case(listed):
    cases = listed("--backend=CPU", "--profile=Smoke", "--model=Qwen2", "--mode=STOCK", "--dtype=fp32", "--check=LoRA")
    assert {(case.cell, case.family) for case in cases} == {("cpu/qwen2/stock/float32", "lora")}
    assert [case.mode for case in listed("--backend=cpu", "--profile=smoke", "--check=dispatch")] == ["regional"]


def test_a_focused_family_runs_on_the_models_that_it_is_meant_for_or_on_those_that_are_named(listed):
    meant_for = {"llama", "mistral", "deepseek_v2-yarn", "granitemoehybrid-uncached", "llama-yarn"}
    assert {case.model for case in listed("--backend=cpu", "--check=context")} == meant_for
    assert {case.model for case in listed("--backend=cpu", "--check=context", "--model=gemma2")} == {"gemma2"}
    assert {case.family for case in listed("--backend=cpu", "--model=tiny:olmo2")} >= {
        "server",
        "context",
        "structured",
    }


def test_a_server_runs_in_the_default_mode_and_never_in_one_that_the_suite_patches(listed):
    def modes(*words):
        return {case.mode for case in listed("--backend=cpu", *words) if case.family == "server"}

    assert modes("--profile=smoke") == modes() == {"compile"}
    assert modes("--profile=release") == CPU_MODES - {"regional"}


def test_the_profiles_cover_a_backends_variants(listed):
    def models(profile):
        return {case.model for case in listed("--backend=cuda", profile) if case.mode == "compile+triton-attn"}

    assert (models("--profile=smoke"), models("--profile=standard")) == (set(), {"llama"})
    assert models("--profile=release") == {
        name
        for name, model in built_in_models().items()
        if "." not in name and "pooling" not in model.kinds and not model.focused
    }


def test_list_covers_backends_that_are_absent(listed):
    backends = {case.backend for case in listed("--profile=smoke")}
    assert backends >= {"cpu", "cuda", "rocm", "hpu", "xpu", "tpu", "tt", "npu"}


def test_shards_partition_the_plan_and_keep_a_models_modes_together(listed):
    shards = [listed("--backend=cpu", f"--shard={index}/3") for index in (1, 2, 3)]
    assert sorted(case for shard in shards for case in shard) == sorted(listed("--backend=cpu"))
    groups = [{case.group for case in shard} for shard in shards]
    assert sum(map(len, groups)) == len(set.union(*groups))
    reordered = listed("--backend=cpu", "--model=qwen2", "--model=llama", "--shard=1/2")
    assert reordered == listed("--backend=cpu", "--model=llama", "--model=qwen2", "--shard=1/2")


@pytest.mark.parametrize(
    ("word", "advice"),
    [
        ("--model=lama", "llama, bloom"),
        ("--mode=lazy", "eager, compile, stock, regional"),
        ("--check=parrot", "parity, dispatch"),
        ("--check=parity.promt", "parity.prompt"),
        ("--backend=gpu", "cuda"),
        ("--dtype=int8", "bfloat16"),
        ("--profile=full", "release"),
        ("--shard=0/2", "from 1 to N"),
        ("--shard=3/2", "from 1 to N"),
        ("--model=./nowhere", "no such file"),
    ],
)
@pytest.mark.parametrize("command", ["list", "run"])
def test_a_bad_selector_is_refused_with_the_valid_names(capsys, monkeypatch, command, word, advice):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "")  # So that it is put back after `run` sets it.
    assert main([command, "--backend=cpu", word]) == 2
    assert advice in capsys.readouterr().err


def test_a_selector_that_gets_no_case_is_not_dropped_in_silence(capsys):
    assert main(["list", "--backend=cpu", "--backend=hpu", "--mode=stock"]) == 2
    assert "leave backend hpu no case" in capsys.readouterr().err
    assert main(["list", "--backend=cpu", "--model=llama", "--model=bloom", "--check=lora"]) == 0
    assert "leave bloom no case" in capsys.readouterr().err


def collected(*words):
    result = run_pytest("--collect-only", "-q", "--vc-profile=smoke", *words)
    return [CaseId.parse(line.partition("[")[2][:-1]) for line in result.stdout.splitlines() if "::" in line]


def test_pytest_collects_the_listed_cases_in_their_order(listed):
    assert collected("-m", "cpu or rocm") == listed("--backend=cpu", "--backend=rocm", "--profile=smoke")
    assert collected("-m", "hpu and parity") == listed("--backend=hpu", "--profile=smoke", "--check=parity")


def test_a_marker_that_is_no_backend_is_refused():
    result = run_pytest("-m", "gaudi")
    assert result.returncode >= 2
    assert "hpu" in result.stderr


def test_a_run_that_selects_nothing_exits_1(tmp_path):
    result = run_pytest("-m", "cpu", "--vc-mode=eager", "--vc-check=dispatch", f"--vc-report={tmp_path}")
    assert result.returncode == 1
    assert "nothing was proved" in result.stdout


def test_the_plugin_leaves_an_unrelated_run_alone(tmp_path):
    (tmp_path / "test_vendor.py").write_text(
        "import sys, pytest\n"
        "@pytest.mark.cpu\n"
        "def test_it():\n"
        "    ours = {name.rpartition('.')[2] for name in sys.modules if name.startswith('vllm')}\n"
        "    assert ours == {'vllm_conformance', 'plugin', 'core', 'options', 'paths'}\n"
    )
    result = run_pytest(
        "-m",
        "cpu",
        "-p",
        "vllm_conformance.plugin",
        cwd=tmp_path,
        env=environment(VC_CACHE=str(tmp_path / "cache")),
    )
    assert result.returncode == 0, result.stdout
    assert not (tmp_path / "cache").exists()


def test_checks_import_only_the_api_and_name_no_backend():
    for file in (ROOT / "conformance").glob("*.py"):
        text = file.read_text()
        assert text.count("vllm_conformance") == text.count("from vllm_conformance.api import") == 1
        assert not any(f'"{name}"' in text for name in ("cpu", "cuda", "rocm", "hpu", "xpu", "tpu", "tt", "npu"))


def test_the_requirements_page_has_not_drifted():
    generated = execute(sys.executable, "-m", "vllm_conformance.specification").stdout
    assert (ROOT / "docs" / "requirements.md").read_text() == generated, "regenerate it: see the page's head"


def test_a_report_folder_outside_the_checkout_changes_nothing_that_is_collected(listed, tmp_path):
    words = ("--collect-only", "-q", "--vc-profile", "smoke", "-m", "hpu", "--vc-report", tmp_path)
    installed = install(ROOT, tmp_path / "site")
    result = run_pytest(*words, env=environment() | {"PYTHONPATH": str(installed)})
    assert result.returncode == 0, result.stdout
    assert result.stdout.count("::") == len(listed("--backend=hpu", "--profile=smoke"))
