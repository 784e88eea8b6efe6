"""Needs zentorch, and a CPU on which vLLM picks it up."""

from pathlib import Path

from running import LLAMA_EAGER, cases, environment, suite

KNOWN = Path(__file__).with_name("known-failures.toml")


def test_a_run_without_it_fails_the_gate_against_one_with_it(tmp_path):
    (tmp_path / "zentorch.py").write_text("raise ImportError('lost from the environment')")
    for name, env in (("with", environment()), ("without", environment(tmp_path))):
        assert suite("run", *LLAMA_EAGER, "--check=parity", "--report", tmp_path / name, env=env).returncode == 0
    assert "zentorch 2." in (tmp_path / "with" / "summary.md").read_text()
    gated = suite("gate", tmp_path / "without", "--baseline", tmp_path / "with")
    assert gated.returncode == 1
    assert "Nothing of zentorch serves any more" in gated.stdout
    assert "zentorch::zentorch_linear_unary to UnquantizedLinearMethod with _C::onednn_mm" in gated.stdout


def test_its_faults_are_known(tmp_path):
    words = ["--model=llama4_text", "--mode=eager", "--dtype=float32", "--dtype=float16", "--check=batch.single"]
    assert suite("run", "--backend=cpu", *words, "--known-failures", KNOWN, "--report", tmp_path).returncode == 0
    assert cases(tmp_path)["cpu/llama4_text/eager/float32/batch.single"]["known"]
