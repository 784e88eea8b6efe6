"""`explain` and `export` on faults in real vLLM. benchmarks/explanations.py tries every planted one."""

import contextlib
import sys

import numpy as np
import pytest
from report_builders import LLAMA, case, write_report
from running import LLAMA_EAGER, PLANTED, ROOT, environment, execute, records, suite

from vllm_conformance.cli.diagnose import explain
from vllm_conformance.core.errors import UsageError
from vllm_conformance.diagnosis.export import without_paths
from vllm_conformance.reference.child.captured import _owners

CELL = "cpu/llama/eager/bfloat16"


def failed(tmp_path, fault, requirement):
    planted, report = environment(PLANTED, PLANTED_FAULT=fault), tmp_path / "report"
    assert suite("run", *LLAMA_EAGER, f"--check={requirement}", "--report", report, env=planted).returncode == 1
    return planted, report


@pytest.mark.long
def test_an_exported_fault_names_its_module_and_goes_with_the_fault(tmp_path):
    planted, report = failed(tmp_path, "activation-approximated", "parity.decode")
    bug = tmp_path / "bug"
    result = suite("export", report, f"{CELL}/parity.decode", "--output", bug, env=planted)
    assert "It exits with 1 here" in result.stdout, result.stderr
    [explanation] = records(report, "explanation")
    assert explanation["culprit"]["name"] == "model.layers.0.mlp.act_fn"
    assert len(explanation["traffic"]) == 1
    assert "act_fn" in (report / "report.html").read_text()

    texts = "".join(file.read_text() for file in bug.iterdir() if file.is_file())
    assert not any(text in texts for text in (str(tmp_path), str(ROOT), sys.prefix, "import vllm_conformance"))
    sound = execute(sys.executable, bug / "reproduce.py", env=environment() | {"PYTHONPATH": ""}, cwd=tmp_path)
    assert sound.returncode == 0, sound.stdout + sound.stderr


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "requirement", "said"),
    [
        ("presence-ignored", "sampling.presence-penalty-tokens", "What is left is the sampler"),
        ("batch-1-crashes", "batch.drain", "The innermost frame outside vLLM's plumbing is"),
    ],
)
def test_no_module_is_blamed_for_the_sampler_or_for_a_crash(tmp_path, fault, requirement, said):
    planted, report = failed(tmp_path, fault, requirement)
    printed = suite("explain", report, f"{CELL}/{requirement}", env=planted).stdout
    assert said in printed
    assert printed.endswith("no wrong module was found\n")


@pytest.mark.long
@pytest.mark.parametrize(
    ("case", "named"),
    [
        ("deepseek_v2/eager/bfloat16/parity.decode", "rotary_emb"),
        ("bloom/eager/float32/parity.decode", "gelu_impl"),
        ("llama/eager/bfloat16/lora.mixed-one-slot", "_proj"),
        ("granitemoehybrid/eager/bfloat16/parity.tokens", "conv_ssm_forward"),
        ("llama/eager/bfloat16/scheduling.chunked-seed", "_bookkeeping_sync"),
        ("llama/eager/bfloat16/speculation.top-k-ngram", "apply_top_k_only"),
    ],
)
def test_a_real_fault_is_traced_and_exported(tmp_path, case, named):
    selectors = map("=".join, zip(("--model", "--mode", "--dtype", "--check"), case.split("/"), strict=True))
    suite("run", "--backend=cpu", *selectors, "--report", tmp_path / "report")
    result = suite("export", tmp_path / "report", f"cpu/{case}", "--output", tmp_path / "bug")
    assert "It exits with 1 here" in result.stdout, result.stdout + result.stderr
    [explanation] = records(tmp_path / "report", "explanation")
    assert named in (explanation["culprit"]["name"] if explanation["culprit"] else explanation["frame"]), explanation


def test_paths_of_the_machine_are_left_out():
    text = "at /home/me/env/lib/python3.12/site-packages/vllm/lora/ops.py:3 and /srv/plugin/runner.py"
    assert without_paths(text) == "at vllm/lora/ops.py:3 and runner.py"


def test_a_row_that_could_be_either_of_two_sequences_is_not_judged():
    steps = [([1, 2, 3], [0, 0, 0]), ([7, 7, 8], [1, 1, 1]), ([5, 4, 6], [2, 2, 2])]
    captured = [{"input_ids": np.array(ids), "positions": np.array(positions)} for ids, positions in steps]
    assert list(_owners(captured, [(1, 7, 4), (2, 7, 5), (3, 8, 6)])) == [
        [(0, 0), (1, 0), (2, 0)],
        [None, None, (2, 1)],
        [(1, 2), (0, 2), (2, 2)],
    ]


def test_no_row_of_a_large_batch_is_given_to_a_sequence_with_another_past():
    draw = np.random.default_rng(0)
    sequences, prompts = draw.integers(500, size=(257, 8)).tolist(), draw.integers(1, 5, size=257)
    steps = [
        [
            (at, place)
            for at in draw.permutation(257)
            for place in range(step and prompts[at] + step - 1, prompts[at] + step)
        ]
        for step in range(4)
    ]
    captured = [
        {"input_ids": np.array([sequences[at][place] for at, place in rows]), "positions": np.array(rows)[:, 1]}
        for rows in steps
    ]
    for rows, owners in zip(steps, _owners(captured, sequences), strict=True):
        judged = [(row, owner) for row, owner in zip(rows, owners, strict=True) if owner]
        assert len(judged) > len(rows) / 2
        assert all(sequences[at][: place + 1] == sequences[owner][: place + 1] for (at, place), (owner, _) in judged)


def test_a_lone_request_is_followed_through_wrong_positions():
    steps = [([1, 2, 3], [0, 0, 2]), ([4], [4])]
    captured = [{"input_ids": np.array(ids), "positions": np.array(positions)} for ids, positions in steps]
    assert list(_owners(captured, [(1, 2, 3, 4, 5)])) == [[(0, 0), (0, 1), (0, 2)], [(0, 3)]]


@pytest.mark.parametrize(
    "second_try", [lambda *_: 2, lambda words, plugins: setattr(plugins[0].explanation, "left", "It passes.") or 0]
)
def test_a_second_try_that_finds_nothing_loses_no_diagnosis(tmp_path, second_try):
    def first_try(words, plugins):
        plugins[0].explanation.failure = "It differs."
        plugins[0].tensors.parent.mkdir()
        plugins[0].tensors.write_text("tensors")
        return 1

    write_report(tmp_path, [case(LLAMA, "fail")])
    explain(first_try, tmp_path, LLAMA)
    with contextlib.suppress(UsageError):
        explain(second_try, tmp_path, LLAMA)
    [explanation] = records(tmp_path, "explanation")
    assert (tmp_path / explanation["tensors"]).read_text() == "tensors"
