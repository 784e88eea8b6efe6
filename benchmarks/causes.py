"""Plants one, two or three faults, and counts the runs whose causes are right. See docs/reference/figures.md."""

import argparse
import contextlib
import io
import os
import random
import sys
from collections import Counter
from fnmatch import fnmatchcase
from itertools import permutations
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "planted"))

from planted_faults import FAULTS
from trials import bench

from vllm_conformance import cli
from vllm_conformance.causes.grouping import causes_in
from vllm_conformance.planning.plan import plan
from vllm_conformance.planning.selection import Selection
from vllm_conformance.results.reader import read_report
from vllm_conformance.results.records import standing
from vllm_conformance.session.context import case_of

# A slice of `standard` that has every kind of check, and takes a minute.
MODELS = ["gpt2", "bloom", "gemma2", "gpt_oss", "mixtral", "glm4_moe", "awq", "gptq", "llava", "bert-mean"]
OF_LLAMA = {
    "eager": (
        "parity.* batch.[!m]* sampling.* mode.* recompile.first-[pl]* recompile.later-plain scheduling.field-* "
        "scheduling.chunked-* scheduling.prefix-cache scheduling.long-decode lora.single lora.several lora.evicted "
        "speculation.greedy-ngram speculation.penalties-ngram kernel.*-norm kernel.shapes-rotary kernel.attention-64"
    ),
    "compile": "parity.* batch.single mode.* sampling.penalties-together-*",
}
SLICE = [f"cpu/{model}/eager/*" for model in MODELS]
SLICE += [f"cpu/llama/{mode}/bfloat16/{each}" for mode, own in OF_LLAMA.items() for each in own.split()]


def is_in_slice(case):
    return any(fnmatchcase(str(case.id), each) for each in SLICE)


class Slicing:
    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if case_of(item) and is_in_slice(case_of(item))]


def report_of(folder, faults):
    own = folder / "+".join(faults)
    if not ((own / "summary.md").exists() and read_report(own).ended):
        print("planting", *faults, file=sys.stderr, flush=True)
        words = ["run", "--backend=cpu", "--jobs=1", "--step-timeout=30", "--overwrite", f"--report={own}"]
        with mock.patch.dict(os.environ, PLANTED_FAULT=" ".join(faults)), contextlib.redirect_stdout(io.StringIO()):
            cli.run_with_plugins(words, [Slicing()])
    return read_report(own)


def failing(report):
    return {case["id"] for case in report.cases if standing(case) == "unexpected"}


def are_right(causes, alone):
    """`alone` has the cases that each fault fails by itself. A fault with no case of its own cannot be seen."""
    found, explained = [{case["id"] for case in cause.cases} for cause in causes], set().union(*alone)
    for faults in permutations(range(len(alone)), len(found)):
        chosen = [alone[index] for index in faults]
        is_whole = set().union(*chosen) == explained
        if is_whole and all(members & explained <= own for members, own in zip(found, chosen, strict=True)):
            return True
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="finished runs are kept here, and skipped")
    parser.add_argument(
        "--every", type=int, default=8, help="take one fault in so many of those that the slice reaches"
    )
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--mixes", type=int, default=10, help="runs with two or three of those faults")
    arguments = parser.parse_args()
    ids = {str(case.id) for case in plan(Selection("standard", ("cpu",))) if is_in_slice(case)}
    reached = [
        name
        for name, fault in FAULTS.items()
        if "error" not in fault.statuses
        and any(f"cpu/{fault.model}/{fault.mode}/bfloat16/{each}" in ids for each in fault.caught_by)
    ]
    faults, draw = reached[arguments.first :: arguments.every], random.Random(0)
    plantings = [[name] for name in faults] + [draw.sample(faults, 2 + turn % 2) for turn in range(arguments.mixes)]
    counts = Counter()
    with bench():
        reports = [report_of(arguments.folder, planted) for planted in plantings]
    for planted, report in zip(plantings, reports, strict=True):
        causes = causes_in([report])
        is_right = are_right(causes, [failing(report_of(arguments.folder, [name])) for name in planted])
        counts[f"{'one fault' if len(planted) == 1 else 'several'}: {'right' if is_right else 'wrong'}"] += 1
        counts.update(f"owner: {cause.owner.name}" for cause in causes)
        print(f"{'right' if is_right else 'WRONG'}: {', '.join(planted)}", *causes, sep="\n    ")
    print(*(f"{count} {name}" for name, count in sorted(counts.items())), sep="\n")


if __name__ == "__main__":
    main()
