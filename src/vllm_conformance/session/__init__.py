"""Turns a pytest run into a conformance run."""

from __future__ import annotations

from pathlib import Path

import pytest

from vllm_conformance.core.errors import UsageError, one_line
from vllm_conformance.core.secrets import without_secrets
from vllm_conformance.planning.discovery import vendor_files
from vllm_conformance.results.ledger import supersede
from vllm_conformance.session import fixtures
from vllm_conformance.session.collector import Collector
from vllm_conformance.session.context import Context
from vllm_conformance.session.distribution import Distribution
from vllm_conformance.session.endings import Endings
from vllm_conformance.session.pace import Pace
from vllm_conformance.session.recorder import Recorder
from vllm_conformance.session.runner import Runner


def activate(config: pytest.Config, whole_suite: bool = True) -> None:
    """The collector and runner work where cases run; the recorder, where their reports arrive."""
    try:
        report, records = (
            config.getoption("--vc-report"),
            not (hasattr(config, "workerinput") or config.option.collectonly),
        )
        if records and report and config.getoption("--vc-overwrite"):
            supersede(Path(report))
        context = Context(config)
        if whole_suite:
            config.args += [str(file.path) for file in vendor_files()]
        plugins = [Collector(context), Runner(context), context.notices, Endings(config), fixtures]
        if records:
            plugins += [Recorder(context), Distribution(context), Pace(context)]
    except (OSError, MemoryError, UsageError) as error:
        raise pytest.UsageError(without_secrets(one_line(error))) from None
    for plugin in plugins:
        config.pluginmanager.register(plugin)
