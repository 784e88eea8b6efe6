"""A release engineer's day, on real engines: shards, a killed run, resuming, and a regression."""

import subprocess

import pytest
from running import COMMAND, PLANTED, cases, checks, environment, records, suite, wait_for

MODELS = [f"--model={name}" for name in ("llama", "mistral", "qwen2")]
SELECTORS = [
    "--backend=cpu",
    "--mode=eager",
    *MODELS,
    *checks("mode.dtype", "sampling.presence-penalty-tokens"),
]


@pytest.mark.long
def test_shards_resume_and_baseline(tmp_path):
    one, two, faulty = (tmp_path / name for name in ("one", "two", "faulty"))
    first = ["run", *SELECTORS, "--shard=1/2", "--report", one]
    run = subprocess.Popen([*COMMAND, *first], env=environment(), stdout=subprocess.DEVNULL)
    try:
        wait_for(lambda: len(cases(one)) >= 2)
    finally:
        run.kill()
    run.wait()
    finished = cases(one)
    assert suite("run", *SELECTORS, "--shard=2/2", "--report", two).returncode == 0

    refused = suite("gate", one, two)
    assert refused.returncode == 1
    assert f"{one}: the report is cut short" in refused.stdout
    cut = (one / "results.jsonl").read_bytes()
    assert suite(*first).returncode == 2
    other = suite(*first, "--resume", "--no-shipped-failures", env=environment(VLLM_CPU_SGL_KERNEL="0"))
    assert other.returncode == 2
    assert "VLLM_CPU_SGL_KERNEL absent against 0; known failures" in other.stdout + other.stderr
    assert suite(*first, "--resume", "--check=parity").returncode == 2
    assert (one / "results.jsonl").read_bytes() == cut

    assert suite(*first, "--resume").returncode == 0
    assert finished.items() <= cases(one).items()
    assert suite("gate", one, two).returncode == 0
    assert suite("gate", one).returncode == 1

    planted = environment(PLANTED, PLANTED_FAULT="presence-ignored")
    assert suite("run", *SELECTORS, "--jobs=2", "--report", faulty, env=planted).returncode == 1
    assert cases(faulty).keys() == cases(one).keys() | cases(two).keys()
    assert len(records(faulty, "cell")) == len(MODELS)
    compared = suite("gate", faulty, "--baseline", one, "--baseline", two)
    assert compared.returncode == 1
    assert "cpu/qwen2/eager/bfloat16/sampling.presence-penalty-tokens" in compared.stdout
