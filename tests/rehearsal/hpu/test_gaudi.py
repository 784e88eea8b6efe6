"""The three faults that this project exists for, planted in vllm-gaudi's own stack. `tox -e rehearse-hpu` runs it."""

import os
import re

import pytest
from running import PLANTED, by_requirement, checks, suite


def trial(report, planted, mode, *requirements, model="llama"):
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(PLANTED)])
    selectors = ["--backend=hpu", f"--model={model}", f"--mode={mode}", *checks(*requirements)]
    suite("run", *selectors, f"--report={report}", env=os.environ | {"PYTHONPATH": path, "PLANTED_FAULT": planted})
    return by_requirement(report)


@pytest.mark.parametrize(
    ("planted", "requirement", "message"),
    [
        ("class-test-skips-layers", "dispatch.layers", r"model\.layers\.0 was skipped"),
        ("gaudi-penalties-recompile", "recompile.first-penalties", "compiled: count_history"),
        ("gaudi-dynamo-cache-too-small", "recompile.cache-limit", "cache limit was reached"),
    ],
)
def test_a_planted_fault_is_caught_and_named(tmp_path, planted, requirement, message):
    case = trial(tmp_path, planted, "regional", requirement)[requirement]
    assert case["status"] == "fail"
    assert re.search(message, case["message"]), case["message"]


def test_whole_model_compilation_serves_once_the_plugin_finds_its_model(tmp_path):
    found = trial(tmp_path, "gaudi-whole-model-mended", "compile", "parity.decode", "mode.execution")
    assert [case["status"] for case in found.values()] == ["pass", "pass"], found


def test_a_plain_window_is_right_in_the_prompt_once_the_plugin_builds_its_masks(tmp_path):
    found = trial(tmp_path, "gaudi-window-mended", "eager", "parity.prompt", "parity.decode", model="mistral")
    assert found["parity.prompt"]["status"] == "pass", found
    # A decode takes its window in whole blocks, which no mask mends.
    assert "starts at token 41" in found["parity.decode"]["message"]
