"""Runs clean vLLM under many seeds of weights and workloads, and prints how near each model came to a limit."""

import argparse
import contextlib
import io
import sys
import tempfile
from collections import Counter, defaultdict

from vllm_conformance import cli
from vllm_conformance.engine.environment import base_environment
from vllm_conformance.pool.host import Host
from vllm_conformance.results.reader import read_report

MODELS = ("llama", "mixtral", "granitemoehybrid-uncached")
CHECKS = ("parity", "batch", "sampling")
SCORES = (
    "average error / limit",
    "request error / limit",
    "stretch error / limit",
    "position error / limit",
    "tilt in standard deviations",
)


def cases_of(model, seed, checks):
    with tempfile.TemporaryDirectory() as report, contextlib.redirect_stdout(io.StringIO()):
        selectors = [
            "--backend=cpu",
            "--mode=eager",
            "--dtype=bfloat16",
            f"--model={model}",
            f"--seed={seed}",
        ]
        cli.main(["run", *selectors, *(f"--check={check}" for check in checks), "--report", report])
        return read_report(report).cases


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=2, default=(1, 20), metavar=("FIRST", "LAST"))
    parser.add_argument("--model", action="append")
    parser.add_argument("--check", action="append")
    options = parser.parse_args()
    alarms = 0
    print("| model | cases | unsupported | false alarms |", " | ".join(f"worst {score}" for score in SCORES), "|")
    print("|---" * (4 + len(SCORES)) + "|")
    with Host.shared(base_environment(1)):
        for model in options.model or MODELS:
            worst, total, unsupported, failed = defaultdict(float), 0, Counter(), 0
            seeds = range(options.seeds[0], options.seeds[1] + 1)
            for seed in seeds:
                for case in cases_of(model, seed, options.check or CHECKS):
                    if case["status"] == "unsupported":
                        unsupported[case["id"]] += 1
                        continue
                    total += 1
                    for score in SCORES:
                        worst[score] = max(worst[score], case["measurements"].get(score) or 0)
                    if case["status"] != "pass" and (case["problem"] or not case["known"]):
                        failed += 1
                        print(f"{case['reproduce']}\n{case['message']}", file=sys.stderr)
                print(f"{model}, seed {seed}: {failed} of {total} so far", file=sys.stderr)
            for case_id, times in unsupported.items():
                if times < len(seeds):  # No limit depends on the seed.
                    failed += times
                    print(f"{case_id} is unsupported at {times} of {len(seeds)} seeds", file=sys.stderr)
            print(
                f"| `{model}` | {total} | {unsupported.total()} | {failed} |",
                " | ".join(f"{worst[score]:.2f}" for score in SCORES),
                "|",
                flush=True,
            )
            alarms += failed or not total
    return int(bool(alarms))


if __name__ == "__main__":
    sys.exit(main())
