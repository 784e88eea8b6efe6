"""Selectors, profiles and shards. Nothing here boots an engine."""

import re
import shlex
from itertools import groupby

import pytest
from running import ROOT, environment, install, run_pytest

from vllm_conformance.backends import known_backends
from vllm_conformance.cli import main
from vllm_conformance.core.cases import CORE_FAMILIES, OPTIONAL, CaseId
from vllm_conformance.models.catalogue import built_in_models
from vllm_conformance.planning.discovery import all_requirements
from vllm_conformance.planning.plan import nameable, plan, whole_profile
from vllm_conformance.planning.selection import Selection
from vllm_conformance.results.known import load_known_failures
from vllm_conformance.results.known.index import CaseIndex
from vllm_conformance.results.reader import read_report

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


def booted(capsys, *words):
    assert main(["list", "--engines", *words]) == 0
    return capsys.readouterr().out.splitlines()


@pytest.mark.parametrize(
    ("backend", "profile", "most"),
    [
        *[("cpu", "standard", 140), ("cuda", "standard", 180), ("rocm", "standard", 200), ("hpu", "standard", 150)],
        *[("cpu", "release", 700), ("cuda", "release", 900)],
    ],
)
def test_a_profile_keeps_to_its_engines_and_boots_each_once(capsys, backend, profile, most):
    assert 100 < len(booted(capsys, f"--backend={backend}", f"--profile={profile}")) <= most
    visits = [engine for engine, _ in groupby(case.engine for case in plan(Selection(profile, (backend,))))]
    assert len(visits) == len(set(visits))


@pytest.mark.parametrize("backend", ["cpu", "cuda", "hpu"])
def test_standard_covers_every_requirement_model_and_kind(listed, backend):
    cases, models = listed(f"--backend={backend}"), built_in_models()
    nameable_ones = {each.rpartition("/")[2] for each in nameable(backend, usual_only=True)}
    left = nameable_ones - {case.requirement for case in cases} - {*OPTIONAL, "multimodal.server-race"}
    assert [each for each in left if not re.search("census|combination|tp4|tp2-pp2|dp2-tp2|options-[^3]", each)] == []
    judged = {case.model for case in cases if case.requirement in ("parity.decode", "pooling.batch", "pooling.server")}
    assert judged >= {name for name, model in models.items() if not model.moves_settings}
    card = {"parity.decode", "batch.single", "sampling.penalties-together-tokens", "recompile.later-plain"}
    for model in ("llama", "deepseek_v2", "granitemoehybrid-uncached", "whisper", "w8a8-dynamic", "llava"):
        own = {(case.mode, case.requirement) for case in cases if case.model == model}
        assert own >= {(mode.name, each) for mode in known_backends()[backend].modes for each in card}
        assert ("regional", "dispatch.layers") in own


def test_release_holds_standard_and_each_model_in_each_mode(listed):
    release = listed("--backend=cpu", "--profile=release")
    assert set(listed("--backend=cpu", "--profile=smoke")) < set(listed("--backend=cpu")) < set(release)
    assert {case.dtype for case in release} == {"bfloat16", "float16", "float32"}
    assert {case.requirement for case in release} == all_requirements().keys() - {
        *OPTIONAL,
        "mode.libraries",
        "mode.options-4",
    }
    for name, model in built_in_models().items():
        assert {case.mode for case in release if case.model == name} >= (
            {"eager"} if model.moves_settings else CPU_MODES
        )


def test_each_shipped_finding_is_in_some_profile_or_among_all_architectures(listed):
    entries = load_known_failures(sorted((ROOT / "fixtures" / "known-failures").glob("*.toml"))).entries
    in_profiles = (each for backend in ("cpu", "cuda", "rocm") for each in whole_profile(backend, "release"))
    index = CaseIndex([*in_profiles, *map(str, listed("--backend=cpu", "--model=all"))])
    kept = {entry.reason for entry in entries if any(map(index.has_match, entry.patterns))}
    assert {entry.reason for entry in entries} - kept == set()


def test_each_case_of_the_released_smoke_profile_and_of_its_failures_can_be_named(listed):
    stored = (read_report(ROOT / "tests" / "stored" / "bcda6b3" / name) for name in ("report", "failures"))
    others = ["cpu/phi3/stock/float16/lora.evicted", "cpu/llama-yarn/regional/float32/context.full-cache"]
    for case in map(CaseId.parse, [*(each for report in stored for each in report.plan[::9]), *others]):
        words = [f"--{name}={getattr(case, name)}" for name in ("backend", "model", "mode", "dtype")]
        assert listed(*words, f"--check={case.requirement}") == [case]


def test_features_share_a_boot_and_a_cases_command_keeps_them_together(capsys):
    words = ["--backend=cpu", "--model=llama", "--mode=eager", "--check=lora.mixed-one-slot"]
    assert booted(capsys, *words) == ["cpu/llama/eager/bfloat16+one-lora"]
    [case] = (each for each in plan(Selection("standard", ("cpu",))) if each.requirement.id == "lora.mixed-one-slot")
    assert booted(capsys, *shlex.split(case.command())[2:]) == [str(case.engine)]
    assert "xgrammar" in str(case.engine)


def test_selectors_override_the_profile_in_any_letter_case(listed):
    cases = listed("--backend=CPU", "--profile=Smoke", "--model=Qwen2", "--mode=STOCK", "--dtype=fp32", "--check=LoRA")
    assert {(case.cell, case.family) for case in cases} == {("cpu/qwen2/stock/float32", "lora")}
    assert {case.cell for case in listed("--backend=cpu", "--profile=smoke", "--check=dispatch.layers")} == {
        "cpu/llama/regional/bfloat16"
    }


def test_a_family_runs_on_the_profiles_models_or_on_those_that_are_named(listed):
    assert {case.model for case in listed("--backend=cpu", "--check=context")} >= {"llama", "mistral", "llama-yarn"}
    assert {case.model for case in listed("--backend=cpu", "--check=context", "--model=gemma2")} == {"gemma2"}
    own = listed("--backend=cpu", "--model=tiny:olmo2")
    assert {case.family for case in own} >= {*CORE_FAMILIES, "server", "context", "structured"}
    assert {case.mode for case in listed("--backend=cpu", "--model=gemma2") if case.family == "sampling"} == CPU_MODES


def test_a_server_runs_in_the_default_mode_and_never_in_one_that_the_suite_patches(listed):
    def modes(*words):
        return {case.mode for case in listed("--backend=cpu", *words) if case.family == "server"}

    assert modes("--profile=smoke") == modes() == {"compile"}
    assert modes("--profile=release") == {"eager", "compile"}
    assert modes("--mode=regional") == set()


def test_the_profiles_cover_a_backends_variants(listed):
    def models(profile):
        return {case.model for case in listed("--backend=cuda", profile) if case.mode == "compile+triton-attn"}

    assert (models("--profile=smoke"), models("--profile=standard")) == (set(), {"llama"})
    assert models("--profile=release") > {"llama", "gemma2", "bloom"}


def test_list_covers_backends_that_are_absent(listed):
    backends = {case.backend for case in listed("--profile=smoke")}
    assert backends >= {"cpu", "cuda", "rocm", "hpu", "xpu", "tpu", "tt", "npu"}


def test_shards_partition_the_plan_and_keep_a_models_modes_together(listed):
    shards = [listed("--backend=cpu", f"--shard={index}/3") for index in (1, 2, 3)]
    assert sorted(case for shard in shards for case in shard) == sorted(listed("--backend=cpu"))
    groups = [{case.group for case in shard if case.requirement == "parity.tokens"} for shard in shards]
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


def test_a_report_folder_outside_the_checkout_changes_nothing_that_is_collected(listed, tmp_path):
    words = ("--collect-only", "-q", "--vc-profile", "smoke", "-m", "hpu", "--vc-report", tmp_path)
    installed = install(ROOT, tmp_path / "site")
    result = run_pytest(*words, env=environment() | {"PYTHONPATH": str(installed)})
    assert result.returncode == 0, result.stdout
    assert result.stdout.count("::") == len(listed("--backend=hpu", "--profile=smoke"))
