"""Compares the suite's cost with booting an engine for each test, as vLLM's own tests do."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import cache, partial
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "planted"))

from browser import start_browser
from serving import served

from vllm_conformance.core.cases import PROFILES
from vllm_conformance.core.paths import FIXTURES, REPORTS, cache_root
from vllm_conformance.engine.environment import FORCED
from vllm_conformance.planning.plan import plan
from vllm_conformance.planning.selection import Selection
from vllm_conformance.pool.pool import EnginePool, Settings
from vllm_conformance.results.reader import read_report
from vllm_conformance.specs.spec import EngineSpec

MODELS = ("llama", "qwen2", "mistral", "gemma2")
REAL = "HuggingFaceTB/SmolLM2-135M"
SUITE = (sys.executable, "-m", "vllm_conformance")
PYTEST = (sys.executable, "-m", "pytest")
EAGER = (*SUITE, "run", "--backend=cpu", "--mode=eager", "--overwrite")
ONE_TEST = """
import sys, vllm
if __name__ == "__main__":
    llm = vllm.LLM(sys.argv[1], dtype="bfloat16", enforce_eager=True, kv_cache_memory_bytes=2**27)
    llm.generate([{"prompt_token_ids": [5, 6, 7]}] * 8, vllm.SamplingParams(max_tokens=32, temperature=0, logprobs=5))
"""


def seconds(*command, env=None):
    began = time.monotonic()
    done = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True)
    if done.returncode > 1:
        sys.exit(done.stdout + done.stderr)
    return time.monotonic() - began


def peak_gibibytes(*command):
    """Of the command and all its children together. A page that forks share counts once."""
    run, peak = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL), 0
    while run.poll() is None:
        try:
            peak = max(peak, sum(each.memory_full_info().pss for each in (run, *run.children(recursive=True))))
        except (psutil.NoSuchProcess, psutil.AccessDenied):
            continue
        time.sleep(2)
    if run.returncode > 1:
        raise subprocess.CalledProcessError(run.returncode, command)
    return peak / 2**30


def tiny_llama():
    case = plan(Selection("smoke", ("cpu",)))[0]
    pool = EnginePool(Settings(), print)
    try:
        return pool.reference(EngineSpec(case.backend, case.model, case.mode, case.dtype)).checkpoint.path
    finally:
        pool.close()


def print_breakdown(folder):
    """Shares of the time that the workers spent, together."""
    report = read_report(folder)
    spent = report.of_type("end")[0]["seconds"]
    total = sum(case["seconds"] for case in report.cases) + spent["shutdown"]
    compiling = sum(cell["boot_seconds"] for cell in report.cells if "/eager/" not in cell["cell"])
    engines = {
        "import of vLLM": spent["import"],
        "eager boots": spent["boot"] - compiling,
        "boots that compile": compiling,
        "engine steps": sum(cell["seconds"]["steps"] for cell in report.cells),
    }
    own = total - sum(engines.values())
    parts = engines | {"reference": spent["reference"], "rest of the suite": own - spent["reference"]}
    print("  " + ", ".join(f"{name} {part / total:.0%}" for name, part in parts.items()))
    boots = Counter((cell["cell"], cell["setup"]) for cell in report.cells)
    crashes = sum(case["status"] == "crash" for case in report.cases)
    print(f"  The suite's own share: {own / total:.0%}")
    print(
        f"  Waiting for the reference: {spent['reference'] / (total - spent['import']):.0%} of the time after imports"
    )
    print(f"  {len(report.cases)} cases in {spent['total']:.0f} s, {crashes} of them crashes")
    print(f"  {boots.total()} boots of {len(boots)} different engines")
    for (cell, setup), count in sorted(boots.items()):
        if count > 1:
            print(f"    {count} of {cell}, {setup}")


@cache
def one_test(scratch):
    """The unit of every ratio. The first of two runs fills the caches."""
    (scratch / "one_test.py").write_text(ONE_TEST)
    environment = os.environ | FORCED | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    command = (sys.executable, scratch / "one_test.py", tiny_llama())
    unit = min(seconds(*command, env=environment) for _ in range(2))
    print(f"One engine for one test: {unit:.1f} s", flush=True)
    return unit


def time_profile(scratch, name):
    unit, report = one_test(scratch), Path(REPORTS, name)
    shutil.rmtree(cache_root())
    began = time.monotonic()
    memory = peak_gibibytes(*SUITE, "run", "--backend=cpu", f"--profile={name}", "--overwrite", "--report", report)
    spent = time.monotonic() - began
    print(f"{name}, cold: {spent / unit:.1f} tests ({spent / 60:.1f} min), in at most {memory:.1f} GiB")
    print_breakdown(report)


def compare_with_baseline(scratch):
    baseline = one_test(scratch)
    cells = (*EAGER, *(f"--model={model}" for model in MODELS), "--report", scratch / "cells")
    seconds(*cells, "--check=parity.decode")
    shutil.rmtree(cache_root() / "scores")
    for scores in ("scored anew", "warm"):
        total = seconds(*cells, "--check=parity", "--check=batch", "--check=sampling")
        print(f"An eager cell, {scores}: {total / len(MODELS) / baseline:.2f} times that")
        print_breakdown(scratch / "cells")


def compare_builds(scratch):
    def boot_seconds():
        cell = ("--backend=cpu", "--model=qwen2", "--mode=compile", "--check=mode.dtype")
        seconds(*SUITE, "run", *cell, "--overwrite", "--report", scratch / "boot")
        return read_report(scratch / "boot").cells[0]["boot_seconds"]

    cold, warm = boot_seconds(), boot_seconds()
    shutil.rmtree(cache_root() / "builds")
    new = boot_seconds()
    print(f"A compiling boot: {cold:.0f} s cold; {new / cold:.2f} of that on a new build, and {warm / cold:.2f} warm")


def time_commands(scratch):
    seconds(*EAGER, *(f"--model={model}" for model in MODELS), "--check=mode.dtype", "--report", scratch / "cells")
    commands = {
        "--help": (*SUITE, "--help"),
        "list": (*SUITE, "list", "--backend=cpu"),
        "gate": (*SUITE, "gate", scratch / "cells"),
        "collection": (*PYTEST, "-m", "cpu", "--collect-only"),
    }
    for name, command in commands.items():
        print(f"{name}: {min(seconds(*command) for _ in range(3)):.1f} s")
    (scratch / "test_unrelated.py").write_text("def test_sum():\n    assert 1 + 1 == 2\n")
    with_plugin, without = (
        min(seconds(*PYTEST, scratch / "test_unrelated.py", *more) for _ in range(5))
        for more in ((), ("-p", "no:vllm_conformance.plugin"))
    )
    print(f"An unrelated pytest run: {with_plugin / without:.2f} times as long with the plugin")


def compare_sizes(scratch, few=3, many=30):
    recipe = (FIXTURES / "models" / "llama.toml").read_text()
    files = [scratch / f"copy-{number}.toml" for number in range(few + many)]
    # No two are alike, so each cell writes its checkpoint and is scored.
    for number, file in enumerate(files, 1):
        file.write_text(recipe.replace("2000.0", str(2000.0 + number)))
    figures = []
    for group in (files[:few], files[few:]):
        models = (f"--model={file}" for file in group)
        memory = peak_gibibytes(*EAGER, *models, "--check=parity.decode", "--report", scratch / "sizes")
        spent = read_report(scratch / "sizes").of_type("end")[0]["seconds"]
        figures.append((spent["total"] - spent["import"], memory))
    longer, larger = (big / small for small, big in zip(*figures, strict=True))
    print(f"{many} cells against {few}: {longer:.1f} times as long after the import, in {larger:.2f} times the memory")


def say(scratch, what, spent):
    print(f"{what}: {spent / one_test(scratch):.2f} tests ({spent:.1f} s)", flush=True)


def time_real_checkpoint(scratch):
    words = (f"--model={REAL}", "--profile=smoke", "--report", scratch / "real")
    say(scratch, f"Smoke's eager cases on {REAL}", seconds(*EAGER, *words))
    print_breakdown(scratch / "real")


def time_endpoint(scratch):
    with served() as server:
        words = (f"--endpoint={server.url}", f"--model={server.checkpoint}", "--backend=cpu", "--mode=eager")
        spent = seconds(*SUITE, "run", *words, "--profile=smoke", "--report", scratch / "endpoint")
    say(scratch, "Smoke on an endpoint", spent)


def time_explain(scratch):
    seconds(*EAGER, "--model=deepseek_v2", "--check=parity.decode", "--report", scratch / "wrong")
    case = "cpu/deepseek_v2/eager/bfloat16/parity.decode"
    say(scratch, "Explaining a wrong kernel", seconds(*SUITE, "explain", scratch / "wrong", case))


def time_large_report(scratch):
    """A real report's records, repeated under the names of other models."""
    seconds(*EAGER, "--model=deepseek_v2", "--check=parity", "--check=batch", "--report", scratch / "seed")
    seed, size = read_report(scratch / "seed"), 10 * len(plan(Selection("release", ("cpu",))))
    own = [json.dumps(record) for record in seed.records if record["type"] in ("case", "boot", "cell")]
    lines = [line.replace("deepseek_v2", f"m{copy}") for copy in range(size // len(seed.cases)) for line in own]
    [planned], large = seed.of_type("plan"), scratch / "large"
    planned |= {"cases": [each["id"] for each in map(json.loads, lines) if each["type"] == "case"]}
    large.mkdir()
    head, end = map(json.dumps, (seed.records[0], planned, *seed.environments)), json.dumps(seed.records[-1])
    (large / "results.jsonl").write_text("\n".join([*head, *lines, end, ""]))
    page = scratch / "merged" / "report.html"
    say(scratch, f"The gate on {size:,} cases", seconds(*SUITE, "gate", large))
    say(scratch, "The same with --output", seconds(*SUITE, "gate", large, "--output", page.parent))
    if browser := start_browser():
        with browser:
            began = time.monotonic()
            browser.get(page.as_uri())
            browser.execute_async_script("requestAnimationFrame(() => setTimeout(arguments[0]))")
            say(scratch, f"Showing its page of {page.stat().st_size / 1e6:.1f} MB", time.monotonic() - began)


MEASURES = {
    "real": time_real_checkpoint,
    "endpoint": time_endpoint,
    "explain": time_explain,
    "report": time_large_report,
    "cells": compare_with_baseline,
    "builds": compare_builds,
    **{name: partial(time_profile, name=name) for name in PROFILES},
    "commands": time_commands,
    "sizes": compare_sizes,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", nargs="?", type=Path, help="only break this saved report's time down")
    parser.add_argument("--only", action="append", choices=MEASURES, help="take this measure alone; may be repeated")
    arguments = parser.parse_args()
    if arguments.report:
        print_breakdown(arguments.report)
        return
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["VC_CACHE"] = str(Path(scratch, "cache"))
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Bytecode is one of the warm caches.
        for name in arguments.only or [name for name in MEASURES if name != "release"]:
            MEASURES[name](Path(scratch))


if __name__ == "__main__":
    main()
