"""Runs `latency` through --endpoint on new servers of clean vLLM, while other processes keep every core busy.

The first logprobs request really compiles on vLLM 0.32.0, so that case must fail. Any other failure is a false alarm.
"""

import argparse
import contextlib
import io
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "planted"))

from serving import served

from vllm_conformance import cli
from vllm_conformance.engine.environment import base_environment
from vllm_conformance.pool.host import Host
from vllm_conformance.results.reader import read_report

REAL_STALL = "latency.first-logprobs"
# Bursts, as a steady load slows a request and its repeats alike.
BURSTS = """
import random, time
while True:
    end = time.monotonic() + random.uniform(0.2, 3)
    while time.monotonic() < end: pass
    time.sleep(random.uniform(0.2, 3))
"""


@contextlib.contextmanager
def busy(count):
    processes = [subprocess.Popen([sys.executable, "-c", BURSTS]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def cases_of(server, seed, hogs):
    with tempfile.TemporaryDirectory() as report, contextlib.redirect_stdout(io.StringIO()), busy(hogs):
        selectors = [f"--endpoint={server.url}", f"--model={server.checkpoint}", f"--seed={seed}", "--check=latency"]
        cli.main(["run", *selectors, f"--report={report}"])
        return {case["id"].rpartition("/")[2]: case for case in read_report(report).cases}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--servers", type=int, default=20, help="how many to start, one after another")
    parser.add_argument("--runs", type=int, default=1, help="on each server; only its first can see the real stall")
    parser.add_argument("--hogs", type=int, default=os.cpu_count(), help="processes that compete for the cores")
    options = parser.parse_args()
    alarms, seen, worst = 0, [], 0.0
    with Host.shared(base_environment(1)):
        for number in range(options.servers):
            with served() as server:
                for run in range(options.runs):
                    cases = cases_of(server, number * options.runs + run, options.hogs)
                    if not run:
                        seen.append(cases.pop(REAL_STALL)["status"] == "fail")
                    for case in cases.values():
                        worst = max(worst, case["measurements"].get("first request / limit", 0))
                        if case["status"] != "pass":
                            alarms += 1
                            print(case["message"], file=sys.stderr)
                    print(f"server {number + 1}, run {run + 1}: {alarms} so far, worst {worst:.2f}", file=sys.stderr)
    print(f"Runs: {options.servers * options.runs}; false alarms: {alarms}; worst first request / limit: {worst:.2f}")
    print(f"The real stall was seen on {sum(seen)} of {len(seen)} servers")
    return int(alarms > 0 or not all(seen))


if __name__ == "__main__":
    sys.exit(main())
