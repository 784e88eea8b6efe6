"""Runs the suite as a user does, in a process of its own."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
PLANTED = ROOT / "tests" / "planted"
COMMAND = (sys.executable, "-m", "vllm_conformance")
LLAMA_EAGER = ("--backend", "cpu", "--model", "llama", "--mode", "eager")


def environment(*path, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    python_path = os.pathsep.join(map(str, (*path, ROOT / "src")))
    # Two test files run at a time.
    return inherited | {"PYTHONPATH": python_path, "OMP_NUM_THREADS": "1"} | variables


def execute(*words, env=None, cwd=ROOT):
    return subprocess.run(
        list(map(str, words)), env=env or environment(), cwd=cwd, capture_output=True, text=True, timeout=1500
    )


def suite(*words, **options):
    return execute(*COMMAND, *words, **options)


def run_pytest(*words, **options):
    return execute(sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *words, **options)


def records(report, kind):
    path = Path(report, "results.jsonl")
    whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [record for record in map(json.loads, whole_lines) if record["type"] == kind]


def cases(report):
    return {case["id"]: case for case in records(report, "case")}


def by_requirement(report):
    return {case_id.rpartition("/")[2]: case for case_id, case in cases(report).items()}


def checks(*names):
    return [f"--check={name}" for name in names]


def install(project, target):
    result = execute(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        target,
        project,
    )
    assert result.returncode == 0, result.stderr
    return target


def wait_for(condition, seconds=400):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
