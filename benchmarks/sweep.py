"""Tries a tiny model of every text architecture that vLLM and Transformers share, on the CPU.

python benchmarks/sweep.py DIR [MODEL_TYPE...]

DIR gets a report for each architecture; one that is there already is kept unless its type is named.
The table is of all of DIR. Exits 1 if a failure has no entry in sweep-causes.toml.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from vllm_conformance import cli
from vllm_conformance.engine.environment import FORCED, base_environment
from vllm_conformance.pool.host import Host
from vllm_conformance.results.reader import read_report

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

CAUSES = Path(__file__).with_name("sweep-causes.toml")
# `dispatch.layers` belongs to the regional mode, but compiles nothing.
RUNS = {"eager": "parity", "regional": "dispatch.layers"}
VERDICTS = ("pass", "vLLM fault", "differs by design", "refused", "bad recipe", "unexplained")


def shared_types() -> list[str]:
    """One model type for each class. A type that only wraps a text model gives way to that model's own."""
    os.environ.update(FORCED)
    from transformers import CONFIG_MAPPING
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    from vllm import ModelRegistry

    return [
        model_type
        for model_type, architecture in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()
        if architecture in ModelRegistry.get_supported_archs()
        and CONFIG_MAPPING[model_type].model_type == model_type
        and "text_config" not in CONFIG_MAPPING[model_type].sub_configs
    ]


def failures(folder: Path) -> list[dict[str, Any]]:
    return [
        case
        for mode in RUNS
        if (folder / mode).exists()
        for case in read_report(folder / mode).cases
        if case["status"] != "pass"
    ]


def try_type(model_type: str, folder: Path) -> None:
    for mode, check in RUNS.items():
        words = [
            "--model",
            f"tiny:{model_type}",
            "--mode",
            mode,
            "--check",
            check,
            "--report",
            str(folder / mode),
        ]
        with contextlib.redirect_stdout(io.StringIO()):
            cli.main(["run", "--backend", "cpu", "--overwrite", *words])


def is_finished(folder: Path) -> bool:
    reports = [folder / mode for mode in RUNS]
    return all(report.exists() and read_report(report).ended for report in reports)


def explain(model_type: str, case: dict[str, Any], causes: list[dict[str, Any]]) -> tuple[str, str]:
    for cause in causes:
        if model_type in cause["types"] and cause["signature"] in case["message"]:
            return cause["verdict"], cause["reason"]
    verdict = {"unsupported": "refused", "error": "bad recipe"}.get(case["status"], "unexplained")
    return verdict, " ".join(case["message"].splitlines()[:3])[:200]


def judge(folder: Path, causes: list[dict[str, Any]]) -> tuple[str, str]:
    """The least favourable verdict among its cases."""
    if not is_finished(folder):
        return "unexplained", "The run did not finish."
    verdicts = [explain(folder.name, case, causes) for case in failures(folder)]
    return max(verdicts, key=lambda each: VERDICTS.index(each[0]), default=("pass", ""))


def print_table(reports: Path) -> bool:
    """True if sweep-causes.toml knows every failure."""
    causes = tomllib.loads(CAUSES.read_text())["cause"]
    groups: dict[tuple[str, str], list[str]] = {}
    for folder in sorted(filter(Path.is_dir, reports.iterdir())):
        groups.setdefault(judge(folder, causes), []).append(folder.name)
    counts: Counter[str] = Counter()
    print("| verdict | model types | cause |\n|---|---|---|")
    for (verdict, reason), types in sorted(groups.items(), key=lambda group: VERDICTS.index(group[0][0])):
        print(f"| {verdict} | {', '.join(types)} | {reason} |")
        counts[verdict] += len(types)
    print(f"\n{counts.total()} architectures: " + ", ".join(f"{counts[each]} {each}" for each in VERDICTS))
    return {reason for verdict, reason in groups if verdict != "pass"} <= {cause["reason"] for cause in causes}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("reports", type=Path, metavar="DIR")
    parser.add_argument("types", nargs="*", metavar="MODEL_TYPE")
    arguments = parser.parse_args()
    with Host.shared(base_environment(1)):
        types = arguments.types or [each for each in shared_types() if not is_finished(arguments.reports / each)]
        for number, model_type in enumerate(types, 1):
            print(f"{number}/{len(types)} {model_type}", file=sys.stderr, flush=True)
            try_type(model_type, arguments.reports / model_type)
    return int(not print_table(arguments.reports))


if __name__ == "__main__":
    sys.exit(main())
