"""The pytest plugin. It loads in unrelated runs too, where it adds its options and does nothing more."""

from __future__ import annotations

import os
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest

from vllm_conformance.core.options import RUN_OPTIONS, SELECTORS
from vllm_conformance.core.paths import CHECKS, CHECKS_GROUP


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("vllm-conformance")
    for name, settings in (SELECTORS | RUN_OPTIONS).items():
        group.addoption(f"--vc-{name}", **settings)


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> None:
    """pytest takes the DIR of `--vc-report DIR` for tests, and looks for its settings there. So start it again."""
    here, words = config.invocation_params.dir, list(config.invocation_params.args)
    if config.rootpath == here or not (here / "src" / __name__.partition(".")[0]).is_dir():
        return
    valued = {f"--vc-{name}" for name, each in (SELECTORS | RUN_OPTIONS).items() if "metavar" in each}
    for at in reversed([at for at, word in enumerate(words[:-1]) if word in valued]):
        words[at : at + 2] = ["=".join(words[at : at + 2])]
    if len(words) < len(config.invocation_params.args):
        os.execv(sys.executable, [sys.executable, "-m", "pytest", *words])


def pytest_configure(config: pytest.Config) -> None:
    paths = [_path(config, argument) for argument in config.args]
    whole_suite = CHECKS in paths or CHECKS.parent in paths
    if not config.option.help and (whole_suite or _reach_checks(paths)):
        from vllm_conformance.session import activate

        activate(config, whole_suite)


def _reach_checks(paths: list[Path]) -> bool:
    # Told by a path's spelling, since importing a vendor's package would disturb an unrelated run.
    modules = [f"/{point.module.replace('.', '/')}/" for point in entry_points(group=CHECKS_GROUP)]
    return any(
        path.is_relative_to(CHECKS) or any(module in f"{str(path).removesuffix('.py')}/" for module in modules)
        for path in paths
    )


def _path(config: pytest.Config, argument: str) -> Path:
    target = argument.partition("::")[0]
    if config.option.pyargs and target.partition(".")[0] == "vllm_conformance":
        return CHECKS.joinpath(*target.split(".")[2:])
    return Path(config.invocation_params.dir, target).resolve()
