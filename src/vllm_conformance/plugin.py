"""The pytest plugin. It loads in unrelated runs too, where it adds its options and does nothing more."""

from __future__ import annotations

from pathlib import Path

import pytest

from vllm_conformance.core.options import RUN_OPTIONS, SELECTORS
from vllm_conformance.core.paths import CHECKS


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("vllm-conformance")
    for name, settings in (SELECTORS | RUN_OPTIONS).items():
        group.addoption(f"--vc-{name}", **settings)


def pytest_configure(config: pytest.Config) -> None:
    if not config.option.help and any(_reaches_checks(config, argument) for argument in config.args):
        from vllm_conformance.session import activate

        activate(config)


def _reaches_checks(config: pytest.Config, argument: str) -> bool:
    if config.option.pyargs and argument.partition(".")[0] == "vllm_conformance":
        return True
    path = Path(config.invocation_params.dir, argument.partition("::")[0]).resolve()
    return path.is_relative_to(CHECKS) or path == CHECKS.parent
