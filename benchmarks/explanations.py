"""Prints the module that `explain` names for each planted fault, and how often it is the right one.

Exits 1 if it is right for fewer than 9 in 10, or accuses a module where none is wrong. See docs/reference/figures.md.
"""

import argparse
import json
import re
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "planted"))

from planted_faults import FAULTS
from trials import bench, trial

from vllm_conformance.core.documents import tomllib
from vllm_conformance.diagnosis.explain import Explainer
from vllm_conformance.results.explanation import Explanation

# For each fault, a pattern for the module in which its wrong numbers first come out. It is empty if there is none.
EXPECTED = {
    name: group["module"]
    for group in tomllib.loads(Path(__file__).with_name("wrong-modules.toml").read_text())["group"]
    for name in group["faults"]
}


def explained(fault):
    with tempfile.TemporaryDirectory() as folder:
        explainer = Explainer(Explanation(fault.name), Path(folder, "tensors"), tries_switches=False)
        began = time.monotonic()
        trial(fault.name, fault.model, fault.mode, fault.caught_by[:1], [explainer])
    culprit = explainer.explanation.culprit
    left = "; ".join(map(repr, explainer.raised)) or explainer.explanation.left
    return {"module": culprit.name if culprit else "", "left": left, "seconds": time.monotonic() - began}


def is_right(name, found):
    return bool(re.search(EXPECTED[name], found["module"])) if EXPECTED[name] else not found["module"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keep", type=Path, metavar="FILE", help="finished trials are kept here, and skipped")
    parser.add_argument("faults", nargs="*", metavar="FAULT", help="default: all of wrong-modules.toml")
    arguments = parser.parse_args()
    done = json.loads(arguments.keep.read_text()) if arguments.keep.exists() else {}
    with bench():
        for name in (name for name in arguments.faults or EXPECTED if name not in done):
            done[name] = explained(FAULTS[name])
            arguments.keep.write_text(json.dumps(done))
    print("| fault | named | right |\n|---|---|---|")
    for name, found in done.items():
        print(f"| `{name}` | {found['module'] or found['left']} | {'yes' if is_right(name, found) else 'no'} |")
    inside, outside = (
        [is_right(name, done[name]) for name in done if bool(EXPECTED[name]) is has] for has in (True, False)
    )
    print(f"\nThe right module: {sum(inside)} of {len(inside)}. Rightly none: {sum(outside)} of {len(outside)}.")
    return int(sum(inside) < 0.9 * len(inside) or not all(outside))


if __name__ == "__main__":
    sys.exit(main())
