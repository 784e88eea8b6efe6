"""Prints which checks catch each planted fault, beside whether the rule of `check_logprobs_close` does.

Exits 1 if a requirement misses a fault that it must catch. See docs/reference/figures.md.
"""

import argparse
import json
import re
import sys
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "planted"))

from logprobs_close import LogprobsClose
from planted_faults import FAULTS
from trials import bench, steers, trial

# A plant that does not fit the function that it wraps ends the engine too, and that is no catch.
MISFIT = re.compile(r"<locals>\.\w+\(\) (takes|got|missing)")


class Trials:
    """Runs each trial once. With a file, an interrupted measurement goes on where it stopped."""

    def __init__(self, file):
        self._file = file
        self._done = json.loads(file.read_text()) if file and file.exists() else {}

    def run(self, planted, model, mode, requirements):
        key = f"{planted or 'clean'} {model} {mode}"
        done = self._done.setdefault(key, {"cases": {}})
        if missing := [each for each in requirements if each not in done["cases"]]:
            print(key, file=sys.stderr, flush=True)
            rule = LogprobsClose()
            done["cases"] |= trial(planted, model, mode, missing, [rule])
            done["rule objects"] = rule.objects
            if self._file:
                self._file.write_text(json.dumps(self._done))
        return done


def measure(faults, trials):
    """For each fault, its trial and that of its control."""
    cells = defaultdict(list)
    for fault in faults:
        # A control must run as its fault does, with or without the known failures.
        cells[fault.model, fault.mode, fault.control, steers(fault.caught_by[0])].append(fault)
    results = {}
    for (model, mode, control, _), alike in cells.items():
        clean = trials.run(control, model, mode, sorted({each for fault in alike for each in fault.caught_by}))
        results |= {fault.name: (trials.run(fault.name, model, mode, fault.caught_by), clean) for fault in alike}
    return [(fault, *results[fault.name]) for fault in faults]


def misses(fault, planted, clean):
    """Why each requirement that did not catch the fault does not count."""
    reasons = {}
    for requirement in fault.caught_by:
        with_fault, without = (run["cases"][requirement]["status"] for run in (planted, clean))
        # vLLM may refuse some of a case's schemas, and a fault in the others still turns it red.
        is_partial = (
            requirement.startswith("structured.schema-") and clean["cases"][requirement].get("why") == "refused"
        )
        if without != "pass" and not is_partial:
            reasons[requirement] = f"{without} without the fault"
        elif with_fault not in fault.statuses:
            reasons[requirement] = with_fault
        elif MISFIT.search(planted["cases"][requirement]["message"]):
            reasons[requirement] = "the plant itself is broken"
    return reasons


def error_over_limit(run, requirements):
    measured = (run["cases"][requirement]["measurements"] for requirement in requirements)
    ratios = (value for each in measured for name, value in each.items() if name.endswith("error / limit"))
    return max(filter(None, ratios), default=0)


def print_table(results):
    print("| fault | cell | caught by | missed by | error / limit | `check_logprobs_close` |")
    print("|---|---|---|---|---|---|")
    for fault, planted, clean in results:
        missed = misses(fault, planted, clean)
        statuses = {each: planted["cases"][each]["status"] for each in fault.caught_by if each not in missed}
        ratio = error_over_limit(planted, fault.caught_by)
        columns = (
            f"`{fault.name}`",
            f"{fault.model}, {fault.mode}",
            ", ".join(each if status == "fail" else f"{each} ({status})" for each, status in statuses.items()),
            ", ".join(f"{each} ({reason})" for each, reason in missed.items()),
            f"{ratio:.2f}" if ratio > 1 else "",
            "void" if clean["rule objects"] else "sees it" if planted["rule objects"] else "",
        )
        print(f"| {' | '.join(columns)} |")


def print_figures(results):
    # A fault that must give `error` tests the suite's honesty, and is no catch.
    counted = [result for result in results if "error" not in result[0].statuses]
    caught = [fault for fault, planted, clean in counted if not misses(fault, planted, clean)]
    seen = [fault for fault, planted, clean in counted if planted["rule objects"] and not clean["rule objects"]]
    for title, faults in (
        ("Planted", [fault for fault, _, _ in counted]),
        ("Caught by the suite", caught),
        ("Seen by check_logprobs_close", seen),
    ):
        print(f"{title}: {len(faults)} faults, {len({fault.mechanism for fault in faults})} mechanisms")
    ratios = [(error_over_limit(planted, fault.caught_by), fault.name) for fault, planted, _ in counted]
    if over := [pair for pair in ratios if pair[0] > 1]:
        print("Weakest fault caught by its logprobs: error / limit {:.2f} ({})".format(*min(over)))
    worst = max((error_over_limit(clean, fault.caught_by) for fault, _, clean in results), default=0)
    print(f"Worst control: error / limit {worst:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", nargs="*", metavar="FAULT", help="default: the whole catalogue")
    parser.add_argument("--keep", type=Path, metavar="FILE", help="keep finished trials here, and skip them")
    arguments = parser.parse_args()
    if unknown := set(arguments.faults) - FAULTS.keys():
        parser.error(f"no such fault: {', '.join(sorted(unknown))}")
    with bench():
        results = measure([FAULTS[name] for name in arguments.faults or FAULTS], Trials(arguments.keep))
    print_table(results)
    print()
    print_figures(results)
    return int(any(misses(*result) for result in results))


if __name__ == "__main__":
    sys.exit(main())
