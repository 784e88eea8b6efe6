"""The `vllm-conformance` command. Each subcommand imports only what it needs, so that `gate` and `scan` start fast."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vllm_conformance.core.cases import PROFILES
from vllm_conformance.core.errors import COULD_NOT_ASK as COULD_NOT_ASK
from vllm_conformance.core.errors import UsageError, one_line
from vllm_conformance.core.options import RUN_OPTIONS, SELECTORS
from vllm_conformance.core.paths import CHECKS
from vllm_conformance.core.secrets import without_secrets
from vllm_conformance.core.version import version as suite_version

PYTEST_USAGE_ERROR = 4
BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    try:
        _supersede(sys.argv[1:] if argv is None else argv)
        arguments = _parser().parse_args(argv)
        status: int = arguments.command(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    except (OSError, MemoryError, UsageError) as error:
        print(f"vllm-conformance: {without_secrets(one_line(error))}", file=sys.stderr)
        return COULD_NOT_ASK
    return status


def _supersede(words: Sequence[str]) -> None:
    """Before anything can go wrong, a misspelt option included, the results that are to be replaced stop counting."""
    from vllm_conformance.results.files import RESULTS, supersede_views

    early = argparse.ArgumentParser(add_help=False, exit_on_error=False, allow_abbrev=False)
    for name in ("report", "output"):
        early.add_argument(f"--{name}", type=Path, nargs="?")
    given, rest = early.parse_known_args(words)
    if {"-h", "--help"} & {*rest}:
        return
    if rest[:1] == ["run"] and given.report and "--overwrite" in rest:
        from vllm_conformance.results.ledger import supersede

        supersede(given.report)
    elif rest[:1] == ["gate"] and given.output and not (given.output / RESULTS).exists():
        supersede_views(given.output)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vllm-conformance",
        description="Conformance tests for vLLM's hardware backends.",
        epilog="Exit status: 0 holds, 1 does not hold, 2 or more could not be asked.",
    )
    parser.add_argument("--version", action="version", version=suite_version())
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, command: Any, help: str, options: dict[str, dict[str, Any]]) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=help, description=help)
        subparser.set_defaults(command=command)
        for option, settings in options.items():
            subparser.add_argument(f"--{option}", dest=option, **settings)
        return subparser

    run = add("run", _run, "run the checks on the installed vLLM", SELECTORS | RUN_OPTIONS)
    run.add_argument(
        "--jobs", type=int, metavar="N", help="engines to test at once (default: as many tiny models as fit, else 1)"
    )
    listing = add("list", _list, "print the plan as case ids; boots nothing", SELECTORS)
    listing.add_argument("--engines", action="store_true", help="print the engines that it boots instead")
    add("architectures", _architectures, "print what vLLM registers, and how `--model all` covers each", {})
    add("doctor", _doctor, "say what is installed, which backend is active and what is missing", {})
    checkpoint = add(
        "checkpoint", _checkpoint, "write a tiny model to a folder, to be served", {"seed": SELECTORS["seed"]}
    )
    checkpoint.add_argument(
        "model",
        metavar="MODEL",
        help="a built-in name, a recipe file, a config.json, tiny:MODEL_TYPE or an architecture's name",
    )
    checkpoint.add_argument("folder", type=Path, metavar="FOLDER", help="a new or empty folder")
    gate = add("gate", _gate, "give the verdict from saved reports", {})
    gate.add_argument(
        "--require", type=str.lower, choices=PROFILES, help="demand a whole run of this profile, or of a larger one"
    )
    gate.add_argument("--output", type=Path, metavar="DIR", help="write the merged page, JUnit XML and summary here")
    gate.add_argument(
        "--known-failures", type=Path, action="append", default=[], metavar="FILE", help="apply these entries too"
    )
    gate.add_argument("--only-regressions", action="store_true", help="hold if nothing is worse than in the baseline")
    show = add("show", _show, "print saved reports, partial ones too", {})
    show.add_argument(
        "--format",
        type=str.lower,
        choices=("terminal", "markdown", "html", "junit"),
        default="terminal",
        help="the view (default: terminal)",
    )
    draft = add("draft", _draft, "print known-failure entries for the unexpected failures in saved reports", {})
    for comparing in (gate, draft):
        comparing.add_argument(
            "--baseline", type=Path, action="append", default=[], metavar="DIR", help="a report to compare to"
        )
    for reader in (gate, show, draft):
        reader.add_argument("reports", type=Path, nargs="+", metavar="DIR", help="a report's folder")
    explain = add("explain", _explain, "find the smallest traffic, the switch and the module behind a failure", {})
    export = add("export", _export, "write a reproduction of a failure that needs vLLM alone", {})
    export.add_argument("--output", type=Path, required=True, metavar="FOLDER", help="a new or empty folder")
    for diagnosing in (explain, export):
        diagnosing.add_argument("report", type=Path, metavar="DIR", help="a report's folder")
    explain.add_argument("case", nargs="?", metavar="CASE_ID", help="default: one case of each new cause")
    export.add_argument("case", metavar="CASE_ID", help="a case that failed in it")
    scan = add("scan", _scan, "find dispatch on a layer's class in model source", {})
    scan.add_argument("paths", type=Path, nargs="+", metavar="PATH", help="a Python file, or a folder of them")
    return parser


def _run(arguments: argparse.Namespace, plugins: Sequence[object] = ()) -> int:
    import pytest

    from vllm_conformance.cli.jobs import default_jobs

    jobs, sharers = default_jobs(vars(arguments)) if arguments.jobs is None else (arguments.jobs, 1)
    if vars(arguments)["jobs-per-device"] is None:
        vars(arguments)["jobs-per-device"] = sharers
    if jobs < 1:
        raise UsageError("--jobs must be 1 or more")
    # The user's folder and stack may hold pytest settings and plugins that were never meant for this run.
    words = [
        str(CHECKS),
        "-q",
        "-c",
        os.devnull,
        "--rootdir",
        str(CHECKS),
        "--noconftest",
        "--import-mode=importlib",
    ]
    words += ["-p", "vllm_conformance.plugin", "-p", "no:cacheprovider"]
    words += ["-p", "xdist.plugin", "-n", str(jobs)] if jobs > 1 else []
    for name in SELECTORS | RUN_OPTIONS:
        given = getattr(arguments, name)
        for value in given if isinstance(given, list) else [given]:
            if value is not None and value is not False:
                words.append(f"--vc-{name}" if value is True else f"--vc-{name}={value}")
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    os.environ.pop("PYTEST_ADDOPTS", None)
    status = int(pytest.main(words, plugins=list(plugins)) if plugins else pytest.main(words))
    return COULD_NOT_ASK if status == PYTEST_USAGE_ERROR else status


def _list(arguments: argparse.Namespace) -> int:
    from vllm_conformance.planning.plan import engines, idle_selectors, plan
    from vllm_conformance.planning.selection import select
    from vllm_conformance.results.hindsight import with_hindsight

    selection = with_hindsight(select(vars(arguments)), arguments.baseline)
    sys.stderr.writelines(f"{warning}\n" for warning in idle_selectors(selection))
    cases = plan(selection)
    sys.stdout.writelines(
        f"{each}\n" for each in (engines(cases) if arguments.engines else (case.id for case in cases))
    )
    return 0


def _architectures(arguments: argparse.Namespace) -> int:
    from vllm_conformance.planning.registry import architectures

    found = architectures()
    width, covered = max(len(each.name) for each in found), sum(not each.why_not for each in found)
    sys.stdout.writelines(f"{each.name:{width}}  {each.coverage}\n" for each in found)
    print(f"\n{covered} of {len(found)} architectures have a model ({covered / len(found):.0%}).")
    return 0


def _doctor(arguments: argparse.Namespace) -> int:
    from vllm_conformance.cli.doctor import examine

    return examine()


def _checkpoint(arguments: argparse.Namespace) -> int:
    from vllm_conformance.cli.checkpoint import write_checkpoint

    return write_checkpoint(arguments.model, arguments.folder, arguments.seed)


def _gate(arguments: argparse.Namespace) -> int:
    from vllm_conformance.cli.reports import gate

    options = (arguments.require, arguments.output, arguments.known_failures, arguments.only_regressions)
    return gate(arguments.reports, arguments.baseline, *options)


def _show(arguments: argparse.Namespace) -> int:
    from vllm_conformance.cli.reports import show

    return show(arguments.reports, arguments.format)


def _draft(arguments: argparse.Namespace) -> int:
    from vllm_conformance.cli.reports import draft

    return draft(arguments.reports, arguments.baseline)


def run_with_plugins(words: Sequence[str], plugins: Sequence[object]) -> int:
    return _run(_parser().parse_args(words), plugins)


def _explain(arguments: argparse.Namespace) -> int:
    from vllm_conformance.cli.diagnose import explain, explain_causes

    if arguments.case is None:
        return explain_causes(run_with_plugins, arguments.report)
    return explain(run_with_plugins, arguments.report, arguments.case)


def _export(arguments: argparse.Namespace) -> int:
    from vllm_conformance.cli.diagnose import export

    return export(run_with_plugins, arguments.report, arguments.case, arguments.output)


def _scan(arguments: argparse.Namespace) -> int:
    from vllm_conformance.scan.command import run

    return run(arguments.paths)
