"""The `vllm-conformance` command. Each subcommand imports only what it needs, so that `gate` and `scan` start fast."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vllm_conformance import __version__
from vllm_conformance.core.cases import PROFILES
from vllm_conformance.core.errors import UsageError
from vllm_conformance.core.options import RUN_OPTIONS, SELECTORS
from vllm_conformance.core.paths import CHECKS

COULD_NOT_ASK = 2
PYTEST_USAGE_ERROR = 4
BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        status: int = arguments.command(arguments)
        sys.stdout.flush()
    except UsageError as error:
        print(f"vllm-conformance: {error}", file=sys.stderr)
        return COULD_NOT_ASK
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vllm-conformance",
        description="Conformance tests for vLLM's hardware backends.",
        epilog="Exit status: 0 holds, 1 does not hold, 2 or more could not be asked.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, command: Any, help: str, options: dict[str, dict[str, Any]]) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=help, description=help)
        subparser.set_defaults(command=command)
        for option, settings in options.items():
            subparser.add_argument(f"--{option}", dest=option, **settings)
        return subparser

    run = add("run", _run, "run the checks on the installed vLLM", SELECTORS | RUN_OPTIONS)
    run.add_argument("--jobs", type=int, default=1, metavar="N", help="models to test at once, one engine a device")
    add("list", _list, "print the plan as case ids; boots nothing", SELECTORS)
    add("doctor", _doctor, "say what is installed, which backend is active and what is missing", {})
    checkpoint = add(
        "checkpoint", _checkpoint, "write a tiny model to a folder, to be served", {"seed": SELECTORS["seed"]}
    )
    checkpoint.add_argument(
        "model", metavar="MODEL", help="a built-in name, a recipe file, a config.json or tiny:MODEL_TYPE"
    )
    checkpoint.add_argument("folder", type=Path, metavar="FOLDER", help="a new or empty folder")
    gate = add("gate", _gate, "give the verdict from saved reports", {})
    gate.add_argument(
        "--baseline", type=Path, action="append", default=[], metavar="DIR", help="a report to compare to"
    )
    gate.add_argument("--require", type=str.lower, choices=PROFILES, help="demand this profile's whole case list")
    gate.add_argument("--output", type=Path, metavar="DIR", help="write the merged page, JUnit XML and summary here")
    show = add("show", _show, "print saved reports, partial ones too", {})
    show.add_argument("--format", type=str.lower, choices=("terminal", "markdown", "html", "junit"), default="terminal")
    draft = add("draft", _draft, "print known-failure entries for the unexpected failures in saved reports", {})
    for reader in (gate, show, draft):
        reader.add_argument("reports", type=Path, nargs="+", metavar="DIR")
    scan = add("scan", _scan, "find dispatch on a layer's class in model source", {})
    scan.add_argument("paths", type=Path, nargs="+", metavar="PATH")
    return parser


def _run(arguments: argparse.Namespace) -> int:
    import pytest

    if arguments.jobs < 1:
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
    words += ["-p", "xdist.plugin", "-n", str(arguments.jobs)] if arguments.jobs > 1 else []
    for name in SELECTORS | RUN_OPTIONS:
        given = getattr(arguments, name)
        for value in given if isinstance(given, list) else [given]:
            if value is not None and value is not False:
                words.append(f"--vc-{name}" if value is True else f"--vc-{name}={value}")
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    os.environ.pop("PYTEST_ADDOPTS", None)
    status = int(pytest.main(words))
    return COULD_NOT_ASK if status == PYTEST_USAGE_ERROR else status


def _list(arguments: argparse.Namespace) -> int:
    from vllm_conformance.planning.plan import idle_selectors, plan
    from vllm_conformance.planning.selection import select

    selection = select(vars(arguments))
    sys.stderr.writelines(f"{warning}\n" for warning in idle_selectors(selection))
    sys.stdout.writelines(f"{case.id}\n" for case in plan(selection))
    return 0


def _doctor(arguments: argparse.Namespace) -> int:
    from vllm_conformance.cli.doctor import examine

    return examine()


def _checkpoint(arguments: argparse.Namespace) -> int:
    from vllm_conformance.cli.checkpoint import write_checkpoint

    return write_checkpoint(arguments.model, arguments.folder, arguments.seed)


def _gate(arguments: argparse.Namespace) -> int:
    from vllm_conformance.cli.reports import gate

    def required(backend: str, revision: int) -> list[str]:
        from vllm_conformance.planning.revisions import required_cases

        return required_cases(backend, arguments.require, revision)

    profile = arguments.require
    return gate(arguments.reports, arguments.baseline, required if profile else None, profile, arguments.output)


def _show(arguments: argparse.Namespace) -> int:
    from vllm_conformance.cli.reports import show

    return show(arguments.reports, arguments.format)


def _draft(arguments: argparse.Namespace) -> int:
    from vllm_conformance.cli.reports import draft

    return draft(arguments.reports)


def _scan(arguments: argparse.Namespace) -> int:
    from vllm_conformance.scan.command import run

    return run(arguments.paths)
