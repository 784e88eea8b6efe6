"""What large reports and large known-failure files cost: python benchmarks/gate_scale.py"""

import os
import subprocess
import sys
import tempfile
import time
from datetime import date
from itertools import islice
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from browser import start_browser
from report_builders import many_cases, write_report

from vllm_conformance.planning.plan import whole_profile
from vllm_conformance.results.known import load_known_failures

SIZES = (24_000, 240_000)
SHARDS = 8
GLOBS = 5000


def cost(*command):
    """Processor seconds and peak megabytes, start-up included."""
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def measure_gate(folder, size):
    cases = many_cases(size)
    shards = [
        write_report(folder / str(index), list(islice(cases, size // SHARDS)), shard=[index + 1, SHARDS])
        for index in range(SHARDS)
    ]
    gate, page = (sys.executable, "-m", "vllm_conformance", "gate", *shards), folder / "merged" / "report.html"
    for title, more in (("gate", ()), ("gate --output", (f"--output={page.parent}",))):
        print("{:,} cases, {}: {:.1f} s, {:.0f} MB".format(size, title, *cost(*gate, *more)))
    print(f"{size:,} cases, the page: {page.stat().st_size / 1e6:.1f} MB")
    if browser := start_browser():
        with browser:
            began = time.monotonic()
            browser.get(page.as_uri())
            browser.execute_async_script("requestAnimationFrame(() => setTimeout(arguments[0]))")
            print(f"{size:,} cases, a browser that has started shows it after {time.monotonic() - began:.1f} s")


def measure_globs(folder):
    release = whole_profile("cpu", "release")
    patterns = [case_id.replace("/bfloat16/", "/*/") + "*" for case_id in release[:: len(release) // GLOBS][:GLOBS]]
    entries = (f'[[failure]]\ncase = "{each}"\nstatus = "fail"\nsignature = "x"\nreason = "y"\n' for each in patterns)
    (folder / "known.toml").write_text("".join(entries))
    known, started = load_known_failures([folder / "known.toml"]), time.process_time()
    assert not known.problems(["cpu"], lambda _: release, "0.32.0", "", date.today())
    print(f"{len(patterns):,} globs against {len(release):,} cases: {time.process_time() - started:.1f} s")


if __name__ == "__main__":
    for size in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            measure_gate(Path(folder), size)
    with tempfile.TemporaryDirectory() as folder:
        measure_globs(Path(folder))
