"""A failure of each kind is explained and exported with the variables that set it off."""

import json
import os
import shlex
import subprocess
import sys

import pytest
from running import PLANTED, records, suite

from vllm_conformance.engine.environment import CALLERS
from vllm_conformance.engine.switches import callers_switches, parted, with_switches


def test_a_value_is_carried_if_it_is_plain_or_stands_in_the_stacks_source(tmp_path, monkeypatch):
    (tmp_path / "a.py").write_text('mode = os.environ.get("FAST_MODE", "fused")')
    given = {"FAST_MODE": "fused", "VLLM_ACME_FAST": "1", "ACME_SITE": "hunter-two", "VLLM_API_KEY": "1", "OTHER": "1"}
    monkeypatch.setattr(os, "environ", given | {CALLERS: json.dumps(list(given)), "VLLM_OF_THE_SUITE": "1"})
    switches = callers_switches({"acme/a.py": tmp_path / "a.py"})
    assert switches == {"ACME_SITE": None, "FAST_MODE": "fused", "VLLM_ACME_FAST": "1"}
    line = with_switches("vllm-conformance run", switches)
    assert line == "env FAST_MODE=fused VLLM_ACME_FAST=1 vllm-conformance run # Set ACME_SITE as the run had."
    assert parted(line) == ({"FAST_MODE": "fused", "VLLM_ACME_FAST": "1"}, ["vllm-conformance", "run"])


def test_a_value_stays_text_in_the_command():
    assert shlex.split(with_switches("run", {"A": "$(x); #"})) == ["env", "A=$(x); #", "run"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "model", "check"),
    [
        ("strides-ignored", "llama", "kernel.strided-norm"),
        ("empty-launch-raises", "llama", "kernel.empty-norm"),
        ("last-head-halved", "llama", "kernel.attention-64"),
        ("first-token-of-the-batch", "roberta-cls", "pooling.batch"),
        ("image-channels-reversed", "llava", "multimodal.single"),
        ("stop-string-leaks", "llama", "server.stream-completions-plain"),
    ],
)
def test_the_script_shows_the_fault_in_a_clean_shell_and_not_once_it_is_gone(tmp_path, fault, model, check):
    clean = os.environ | {"PYTHONPATH": os.pathsep.join([str(PLANTED), os.environ.get("PYTHONPATH", "")])}
    words = ["--backend=cpu", f"--model={model}", "--mode=eager", f"--check={check}", "--report", tmp_path / "run"]
    assert suite("run", *words, env=clean | {"PLANTED_FAULT": fault}).returncode == 1
    [case] = records(tmp_path / "run", "case")
    assert f"PLANTED_FAULT={fault}" in case["reproduce"]
    exported = suite("export", tmp_path / "run", case["id"], "--output", tmp_path / "bug", env=clean)
    assert "It exits with 1 here" in exported.stdout, exported.stderr
    mended = subprocess.run([sys.executable, tmp_path / "bug" / "reproduce.py"], env=clean | {"PLANTED_FAULT": ""})
    assert mended.returncode == 0
    if not check.startswith(("kernel", "server")):
        [explanation] = records(tmp_path / "run", "explanation")
        assert {"name": "variable PLANTED_FAULT off", "effect": "cures"} in explanation["switches"]
