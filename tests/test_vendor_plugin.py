"""An out-of-tree platform with its own declaration, installed as a vendor would. It is a fixture, not hardware."""

import pytest
from running import ROOT, by_requirement, cases, checks, environment, install, records, run_pytest, suite

from vllm_conformance.core.cases import CORE_FAMILIES


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return install(ROOT / "tests" / "vendor", tmp_path_factory.mktemp("site"))


@pytest.mark.long
def test_its_marker_passes_within_its_limits(site, tmp_path):
    selectors = ["--vc-profile=smoke", "--vc-mode=regional", f"--vc-report={tmp_path}"]
    result = run_pytest("-m", "padded", *selectors, env=environment(site))
    assert result.returncode == 0, result.stdout
    found = by_requirement(tmp_path)
    assert {case["status"] for case in found.values()} == {"pass"}
    assert {case["family"] for case in found.values()} == {*CORE_FAMILIES, "server"}
    assert "top 5 logprobs" in found["parity.decode"]["notes"]
    [stack] = records(tmp_path, "environment")
    assert (stack["backend"], stack["build"]["vllm-padded"]) == ("padded", "1.0")


def test_broken_padding_fails_and_the_plugin_does_not_pass_for_the_cpu(site, tmp_path):
    selectors = [
        "--backend=padded",
        "--backend=cpu",
        "--model=llama",
        "--mode=eager",
        "--check=batch.around-32",
    ]
    result = suite("run", *selectors, "--report", tmp_path, env=environment(site, PADDED_BREAK="padding"))
    assert result.returncode == 1
    padded, cpu = (cases(tmp_path)[f"{name}/llama/eager/bfloat16/batch.around-32"] for name in ("padded", "cpu"))
    assert padded["status"] == "fail"
    assert "request 30 " in padded["message"]
    assert cpu["status"] == "blocked"
    assert "which is backend padded" in cpu["message"]


@pytest.mark.long
def test_a_bucket_left_out_of_warmup_fails(site, tmp_path):
    selectors = ["--backend=padded", "--model=llama", "--mode=regional", *checks("recompile.first-plain")]
    result = suite("run", *selectors, "--report", tmp_path, env=environment(site, PADDED_BREAK="warmup"))
    assert result.returncode == 1
    case = by_requirement(tmp_path)["recompile.first-plain"]
    assert case["status"] == "fail"
    assert "llama.py" in case["message"]
    assert "size mismatch" in case["message"]


def test_its_own_check_runs_with_two_features_at_once(site, tmp_path):
    selectors = ["--backend=padded", "--mode=eager", "--check=padding", "--jobs=2"]
    result = suite("run", *selectors, "--report", tmp_path, env=environment(site))
    assert result.returncode == 0, result.stdout
    assert list(cases(tmp_path)) == ["padded/llama/eager/bfloat16/padding.lone-row"]
    [boot] = records(tmp_path, "boot")
    assert boot["features"] == ["no-prefix-cache", "one-sequence"]
    assert (boot["resolved"]["max_sequences"], boot["resolved"]["prefix_caching"]) == (1, False)


@pytest.mark.long
def test_its_variant_is_booted_and_proved(site, tmp_path):
    selectors = ["--backend=padded", "--mode=regional+small-blocks", *checks("mode.arguments", "parity.decode")]
    result = suite("run", *selectors, "--model=llama", "--report", tmp_path, env=environment(site))
    assert result.returncode == 0, result.stdout
    assert records(tmp_path, "boot")[0]["resolved"]["block_size"] == 32
    assert "crosses the block of 32 tokens" in by_requirement(tmp_path)["parity.decode"]["notes"]
