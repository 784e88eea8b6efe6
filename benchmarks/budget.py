"""Prints the share of the planted faults that a profile, or a run with a time budget, reaches.

A fault counts once a case that must catch it has run. `benchmarks/detection.py` shows that those cases do catch it.
"""

import argparse
import json
import sys
from itertools import accumulate
from pathlib import Path
from statistics import fmean

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "planted"))

from planted_faults import FAULTS
from planted_faults.catalogue import ENDPOINT

from vllm_conformance.core.cases import CaseId
from vllm_conformance.planning import durations
from vllm_conformance.planning.plan import plan
from vllm_conformance.planning.selection import Selection
from vllm_conformance.planning.shares import widest_first
from vllm_conformance.results.hindsight import fitted_to
from vllm_conformance.results.reader import read_report, read_reports

MINUTES = (2, 5, 10)
COUNTED = [fault for fault in FAULTS.values() if "error" not in fault.statuses]
HEADER = "# Written by `python benchmarks/budget.py --record REPORT`."


def catchers(fault):
    """A fault of the server's front end is there in every mode, and the profiles boot a server in the default one."""
    return [f"{fault.model}/{'compile' if fault.mode == ENDPOINT else fault.mode}/{each}" for each in fault.caught_by]


def share(faults, cases):
    ran = {f"{case.model}/{case.mode}/{case.requirement}" for case in cases}
    return fmean(not ran.isdisjoint(catchers(fault)) for fault in faults)


def print_estimates(jobs):
    for profile in ("standard", "release"):
        ids = [case.id for case in plan(Selection(profile, ("cpu",)))]
        print(f"The {profile} profile reaches {share(COUNTED, ids):.1%} of {len(COUNTED)} faults. It misses:")
        print("  " + (", ".join(fault.name for fault in COUNTED if not share([fault], ids)) or "none"))
    shipped = durations.shipped_durations()
    cases = [case for own in widest_first(plan(Selection("standard", ("cpu",))), (), shipped) for case in own]
    ends = list(zip(cases, accumulate(shipped.in_turn(cases)), strict=True))
    for minutes in MINUTES:
        reached = share(COUNTED, [case.id for case, end in ends if end <= 60 * minutes * jobs])
        print(f"{minutes} min of standard, at the shipped durations and with {jobs} jobs: {reached:.0%}")


def print_measured(folder):
    report = read_report(folder)
    cases = [CaseId.parse(case["id"]) for case in report.cases if case["status"] != "unsupported"]
    budget, seconds = report.selection.get("time_budget"), report.of_type("end")[0]["seconds"]["total"]
    print(f"{budget} min: {len(cases)} cases in {seconds:.0f} s, which reach {share(COUNTED, cases):.0%} of the faults")


def record(folders):
    def lines(table):
        return [f"{json.dumps(name)} = {value:.3g}" for name, value in sorted(table.items())]

    fitted = fitted_to(read_reports(folders), durations.Durations({}, {}))
    tables = ["[seconds]", *lines(fitted.seconds), "", "[models]", *lines(fitted.models)]
    durations.FILE.write_text(
        "\n".join([f"{HEADER} Work takes its seconds times its model's factor.", "", *tables, ""])
    )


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
