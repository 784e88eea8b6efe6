"""Prints the share of the planted faults that a run with a time budget reaches. See docs/pipelines.md.

A fault counts once a case that must catch it has run. `benchmarks/detection.py` shows that those cases do catch it.
"""

import argparse
import json
import random
import sys
from collections import defaultdict
from itertools import accumulate
from pathlib import Path
from statistics import fmean

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "planted"))

from planted_faults import FAULTS
from planted_faults.catalogue import ENDPOINT

from vllm_conformance.core.cases import CaseId
from vllm_conformance.planning import durations, priorities
from vllm_conformance.planning.hindsight import Hindsight
from vllm_conformance.planning.plan import plan
from vllm_conformance.planning.selection import Selection
from vllm_conformance.results.hindsight import first_boots
from vllm_conformance.results.reader import read_report, read_reports

MINUTES = (2, 5, 10)
SPLITS = 10
COUNTED = [fault for fault in FAULTS.values() if "error" not in fault.statuses]
HEADER = "# Written by `python benchmarks/budget.py --record REPORT`."


def catchers(fault):
    """A fault of the server's front end is there in every mode, and the profiles boot a server in the default one."""
    return [f"{fault.model}/{'compile' if fault.mode == ENDPOINT else fault.mode}/{each}" for each in fault.caught_by]


def catches(faults):
    counts = defaultdict(float)
    for fault in faults:
        for name in catchers(fault):
            counts[name] += 1 / len(fault.caught_by)
    return counts


def share(faults, cases):
    ran = {f"{case.model}/{case.mode}/{case.requirement}" for case in cases}
    return fmean(not ran.isdisjoint(catchers(fault)) for fault in faults)


def within(minutes, cases, jobs):
    ends = accumulate(durations.shipped_durations().in_turn(cases))
    return [case for case, end in zip(cases, ends, strict=True) if end <= 60 * minutes * jobs]


def print_row(title, shares):
    print(f"| {title} |", " | ".join(f"{each:.0%}" for each in shares), "|")


def print_estimates(jobs):
    cases = plan(Selection("standard", ("cpu",)))

    def shares(ordered, faults):
        return [share(faults, within(minutes, [case.id for case in ordered], jobs)) for minutes in MINUTES]

    def ordered_by(faults):
        return priorities.likeliest_first(cases, Hindsight(), [], catches(faults))

    print_row(
        f"order, at the shipped durations and with {jobs} jobs | " + " | ".join(f"{each} min" for each in MINUTES), []
    )
    print_row("the plan's own", shares(cases, COUNTED))
    print_row("by what each case has caught", shares(ordered_by(COUNTED), COUNTED))
    held_out = []
    for seed in range(SPLITS):
        # By mechanism, since the variants of one fault would give each other away.
        mechanisms = sorted({fault.mechanism for fault in COUNTED})
        seen = set(random.Random(seed).sample(mechanisms, len(mechanisms) // 2))
        known, new = ([fault for fault in COUNTED if (fault.mechanism in seen) == side] for side in (True, False))
        held_out.append(shares(ordered_by(known), new))
    print_row("the same from half of the faults, on the other half", map(fmean, zip(*held_out, strict=True)))
    print(f"The whole profile reaches {share(COUNTED, [case.id for case in cases]):.0%} of {len(COUNTED)} faults.")


def print_measured(folder):
    report = read_report(folder)
    cases = [CaseId.parse(case["id"]) for case in report.cases if case["status"] != "unsupported"]
    budget, seconds = report.selection.get("time_budget"), report.of_type("end")[0]["seconds"]["total"]
    print(f"{budget} min: {len(cases)} cases in {seconds:.0f} s, which reach {share(COUNTED, cases):.0%} of the faults")


def record(folders):
    def lines(table):
        return [f"{json.dumps(name)} = {value:.3g}" for name, value in sorted(table.items())]

    reports = read_reports(folders)
    # What this host turned away at once takes its time on another.
    served = (case for report in reports for case in report.cases if case["status"] not in ("unsupported", "blocked"))
    seconds = {CaseId.parse(case["id"]): case["seconds"] for case in served}
    fitted = durations.Durations({}, {}).fitted(seconds, first_boots(reports))
    tables = ["[seconds]", *lines(fitted.seconds), "", "[models]", *lines(fitted.models)]
    durations.FILE.write_text(
        "\n".join([f"{HEADER} Work takes its seconds times its model's factor.", "", *tables, ""])
    )
    title = f"{HEADER} The planted faults, shared among the cases that catch them."
    priorities.CATCHES.write_text("\n".join([title, "", *lines(catches(COUNTED)), ""]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="*", metavar="REPORT", help="runs with a time budget; without any, estimate")
    parser.add_argument("--record", action="store_true", help="write the shipped durations from these reports")
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    if arguments.record:
        record(arguments.reports)
    elif arguments.reports:
        for folder in arguments.reports:
            print_measured(folder)
    else:
        print_estimates(arguments.jobs)


if __name__ == "__main__":
    main()
