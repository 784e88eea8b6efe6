"""Turns a pytest run into a conformance run."""

from __future__ import annotations

import pytest

from vllm_conformance.core.errors import UsageError
from vllm_conformance.planning.discovery import vendor_files
from vllm_conformance.session import fixtures
from vllm_conformance.session.collector import Collector
from vllm_conformance.session.context import Context
from vllm_conformance.session.recorder import Recorder
from vllm_conformance.session.runner import Runner


def activate(config: pytest.Config, whole_suite: bool = True) -> None:
    """The collector and runner work where cases run; the recorder, where their reports arrive."""
    try:
        context = Context(config)
        if whole_suite:
            config.args += [str(file.path) for file in vendor_files()]
        plugins = [Collector(context), Runner(context), context.notices, fixtures]
        if not context.is_worker and not config.option.collectonly:
            plugins.append(Recorder(context))
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None
    for plugin in plugins:
        config.pluginmanager.register(plugin)
