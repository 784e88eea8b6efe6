"""A short `parity` and `sampling` on the attention kernels and the runner of GPUs. `tox -e rehearse-gpu` runs it."""

import os
from pathlib import Path

import pytest
from running import checks, records, suite

REQUIREMENTS = ("parity.prompt", "parity.decode", "sampling.penalties-together-logprobs", "mode.arguments")


@pytest.mark.parametrize("attention", ["TRITON_ATTN", "ROCM_ATTN"])
def test_it_is_right_and_the_report_says_rehearsal(tmp_path, attention):
    # The interpreter has no bfloat16.
    cell = ["--backend=cpu", f"--model={Path(__file__).with_name('short-llama.toml')}", "--mode=eager", "--dtype=fp16"]
    words = [*cell, f"--engine-arg=attention_backend={attention}", *checks(*REQUIREMENTS), f"--report={tmp_path}"]
    result = suite("run", *words, env=dict(os.environ))
    assert [case["status"] for case in records(tmp_path, "case")] == ["pass"] * len(REQUIREMENTS), result.stdout
    [boot] = records(tmp_path, "boot")
    assert boot["resolved"]["attention_backend"] == attention
    assert boot["resolved"]["runner"].startswith("vllm.v1.worker.cpu.model_runner."), "this is not the V2 runner"
    assert "a rehearsal with Triton's interpreter" in result.stdout
