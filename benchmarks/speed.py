"""Compares the suite's cost with booting an engine for each test, as vLLM's own tests do."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from vllm_conformance.engine.environment import FORCED
from vllm_conformance.engine.lab import Lab, Settings
from vllm_conformance.engine.spec import EngineSpec
from vllm_conformance.plan import plan
from vllm_conformance.report.reader import read_report
from vllm_conformance.selection import Selection

MODELS = ("llama", "qwen2", "mistral", "gemma2")
SUITE = (sys.executable, "-m", "vllm_conformance")
ONE_TEST = """
import sys, vllm
if __name__ == "__main__":
    llm = vllm.LLM(sys.argv[1], dtype="bfloat16", enforce_eager=True, kv_cache_memory_bytes=2**27)
    llm.generate([{"prompt_token_ids": [5, 6, 7]}] * 8, vllm.SamplingParams(max_tokens=32, temperature=0, logprobs=5))
"""


def seconds(*command, env=None):
    began = time.monotonic()
    subprocess.run(list(map(str, command)), env=env, check=True, capture_output=True)
    return time.monotonic() - began


def tiny_llama():
    case = plan(Selection("smoke", ("cpu",)))[0]
    lab = Lab(Settings(), print)
    try:
        return lab.reference(EngineSpec(case.backend, case.model, case.mode, case.dtype)).checkpoint.path
    finally:
        lab.close()


def main(scratch):
    (scratch / "one_test.py").write_text(ONE_TEST)
    environment = os.environ | FORCED | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    one_test = (sys.executable, scratch / "one_test.py", tiny_llama())
    cells = [*SUITE, "run", "--backend=cpu", "--mode=eager", *(f"--model={model}" for model in MODELS)]
    # The first of each pair fills the caches.
    baseline = min(seconds(*one_test, env=environment) for _ in range(2))
    seconds(*cells, "--check=parity.decode", "--report", scratch / "warming")
    total = seconds(*cells, "--check=parity", "--check=batch", "--check=sampling", "--report", scratch / "report")

    report = read_report(scratch / "report")
    spent = report.of_type("end")[0]["seconds"]
    parts = {name: spent[name] for name in ("import", "boot", "reference")}
    parts["engine steps"] = sum(cell["seconds"]["steps"] for cell in report.cells)
    parts["the rest"] = total - sum(parts.values())
    print(f"One engine for one test: {baseline:.1f} s")
    print(f"An eager cell of {len(report.cases) // len(MODELS)} cases: {total / len(MODELS) / baseline:.2f} times that")
    for name, part in parts.items():
        print(f"  {name:14}{part / total:5.0%}")
    commands = {
        "--help": (*SUITE, "--help"),
        "list": (*SUITE, "list", "--backend=cpu"),
        "gate": (*SUITE, "gate", scratch / "report"),
        "collection": (sys.executable, "-m", "pytest", "-m", "cpu", "--collect-only"),
    }
    for name, command in commands.items():
        print(f"{name}: {seconds(*command):.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
