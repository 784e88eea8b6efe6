"""The main job on real vLLM, and the package as users install it."""

import re
import shlex
import sys

import pytest
from running import (
    LLAMA_EAGER,
    ROOT,
    by_requirement,
    cases,
    environment,
    execute,
    install,
    records,
    run_pytest,
    suite,
)

from vllm_conformance.internals.changes import CHANGES


def test_the_smoke_profile_holds_and_shows_the_late_logprobs_compile(tmp_path):
    env = environment(VLLM_API_KEY="hunter2", VLLM_LOGGING_LEVEL="INFO")
    result = run_pytest("-m", "cpu", "--vc-profile", "smoke", "--vc-report", tmp_path, env=env)
    assert result.returncode == 0, result.stdout
    found = cases(tmp_path)
    assert list(found) == suite("list", "--backend", "cpu", "--profile", "smoke").stdout.split()
    failed = {case_id: case for case_id, case in found.items() if case["status"] != "pass"}
    assert set(failed) == {f"cpu/llama/{mode}/bfloat16/recompile.first-logprobs" for mode in ("eager", "compile")}
    assert all(case["known"] and "batched_count_greater_than" in case["message"] for case in failed.values())
    assert "Known faults of vLLM:" in result.stdout

    boots = [(cell["cell"], cell["setup"]) for cell in records(tmp_path, "cell")]
    assert len(boots) == len(set(boots)) == 6
    assert set(records(tmp_path, "cell")[0]["steps"]) == {"plain", "sampled", "penalties", "logprobs"}
    eager = records(tmp_path, "boot")[0]
    assert [(boot["cell"], boot["setup"]) for boot in records(tmp_path, "boot")] == boots
    assert {"enforce_eager": True, "max_num_seqs": 72}.items() <= eager["arguments"].items()
    resolved = {"attention_backend": "CPU_ATTN", "model_implementation": "vllm", "block_size": 128}
    assert resolved.items() <= eager["resolved"].items()
    assert eager["resolved"]["runner"].endswith("CPUModelRunner")
    assert set(eager["changes"]) == set(CHANGES) - {"regional-compilation", "decoder-start-token", "forked-ranks"}
    [server] = [boot for boot in records(tmp_path, "boot") if boot["driver"] == "server"]
    assert (server["cell"], server["changes"]) == ("cpu/llama/compile/bfloat16", {})
    assert records(tmp_path, "environment")[0]["variables"]["VLLM_LOGGING_LEVEL"] == "INFO"
    assert "hunter2" not in (tmp_path / "results.jsonl").read_text()
    assert all((tmp_path / case["log"]).stat().st_size for case in found.values())
    assert suite("gate", tmp_path, "--require", "smoke").returncode == 0
    assert suite("gate", tmp_path, "--require", "standard").returncode == 1


def test_an_installed_wheel_runs_from_a_folder_with_hostile_pytest_settings(tmp_path):
    site = install(ROOT, tmp_path / "site")
    assert {entry.name.partition("-")[0] for entry in site.iterdir()} == {"vllm_conformance", "bin"}
    folder = tmp_path / "elsewhere"
    (folder / "vllm").mkdir(parents=True)
    (folder / "vllm" / "__init__.py").write_text("raise ImportError('a source tree, not the installed vLLM')")
    (folder / "conftest.py").write_text("raise RuntimeError('not meant for the suite')")
    (folder / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option\n")
    options = {"env": environment() | {"PYTHONPATH": str(site)}, "cwd": folder}
    where = execute(sys.executable, "-c", "from vllm_conformance.core.paths import CHECKS; print(CHECKS)", **options)
    assert where.stdout.startswith(str(site))

    result = suite("run", *LLAMA_EAGER, "--check", "parity.decode", "--report", "out", **options)
    assert result.returncode == 0, result.stdout
    found = by_requirement(folder / "out")
    again = shlex.split(found["parity.decode"]["reproduce"])
    assert suite("list", *again[2:], **options).stdout.split() == [found["parity.decode"]["id"]]


@pytest.mark.long
def test_an_absent_backend_fails_with_its_name_whatever_is_known(tmp_path):
    known = tmp_path / "known.toml"
    known.write_text('[[failure]]\ncase = "hpu/*"\nstatus = "blocked"\nsignature = "not available"\nreason = "away"\n')
    report = tmp_path / "report"
    result = run_pytest("-m", "hpu", "--vc-profile=smoke", f"--vc-known-failures={known}", f"--vc-report={report}")
    assert result.returncode == 1
    assert result.stdout.count("Backend hpu is not available") == 1
    assert {(case["status"], case["known"]) for case in cases(report).values()} == {("blocked", False)}


def test_doctor_names_the_active_backend_and_a_variable_that_would_downgrade_it():
    result = suite("doctor", env=environment(VLLM_CPU_CI_ENV="1"))
    assert result.returncode == 0
    assert "Active backend: cpu" in result.stdout
    assert "VLLM_CPU_CI_ENV is set" in result.stdout


def test_without_vllm_doctor_and_run_say_why(tmp_path):
    (tmp_path / "vllm.py").write_text("raise ImportError('libdevice.so is missing')")
    for words in (["doctor"], ["run", "--profile=smoke", "--report", tmp_path / "report"]):
        result = suite(*words, env=environment(tmp_path))
        assert result.returncode == 1
        assert "libdevice.so is missing" in result.stdout


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_notice_of_a_long_wait_has_a_line_of_its_own(tmp_path, jobs):
    (tmp_path / "vllm.py").write_text("import time; time.sleep(6); raise ImportError")
    result = suite("run", *LLAMA_EAGER, "--check=mode", f"--jobs={jobs}", env=environment(tmp_path))
    notices = [line for line in result.stdout.splitlines() if "importing vLLM" in line]
    assert notices
    assert all(
        re.fullmatch(r"\[cpu/llama/eager/bfloat16/mode\.\w+: importing vLLM \(\d+ s\)\]", line) for line in notices
    )
    assert not result.stderr


@pytest.mark.long
@pytest.mark.parametrize(("layers", "status"), [(2, "unsupported"), (3, "pass")])
def test_a_model_too_shallow_to_repeat_a_layer_raises_no_alarm(tmp_path, layers, status):
    recipe, report = tmp_path / "shallow.toml", tmp_path / "report"
    recipe.write_text(f'model_type = "llama"\n[config]\nnum_hidden_layers = {layers}\n')
    selectors = ("--backend=cpu", f"--model={recipe}", "--mode=regional", "--check=recompile.depth")
    result = suite("run", *selectors, "--report", report)
    assert report.exists(), result.stderr
    assert by_requirement(report)["recompile.depth"]["status"] == status
