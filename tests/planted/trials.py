"""Runs requirements on vLLM with a fault planted. The trials of one `bench` share one import of vLLM."""

import contextlib
import io
import json
import os
import re
import tempfile
from functools import cache, partial
from pathlib import Path
from unittest import mock

import pytest
from planted_faults.catalogue import ENDPOINT
from serving import served

from vllm_conformance import cli
from vllm_conformance.backends.cpu import CPU
from vllm_conformance.engine import environment
from vllm_conformance.pool.host import Host

PLUGIN_FOLDER = Path(__file__).resolve().parent
_servers = contextlib.ExitStack()


@contextlib.contextmanager
def bench():
    path = os.pathsep.join(filter(None, [str(PLUGIN_FOLDER), os.environ.get("PYTHONPATH")]))
    # A fault is no switch of the compiler's, so the trials share the graphs that it leaves alone.
    no_switch = re.compile(f"PLANTED_FAULT$|{environment.NO_SWITCH.pattern}")
    with (
        mock.patch.dict(os.environ, PYTHONPATH=path),
        mock.patch.object(environment, "NO_SWITCH", no_switch),
        Host.shared(environment.base_environment(1)),
        _servers,
    ):
        _servers.callback(endpoint.cache_clear)
        yield


@cache
def endpoint():
    """One server for all the trials of a bench."""
    return _servers.enter_context(served())


def steers(requirement):
    """A combination steers round the faults that are known, and would otherwise stop at one of those."""
    return requirement.startswith("combination.")


def trial(planted, model, mode, requirements, plugins=(), options=()):
    """Each requirement's line of the report, at bf16. An empty `planted` leaves vLLM clean."""
    arguments = ["run", "--backend=cpu", f"--model={model}", "--dtype=bfloat16", *options]
    if mode == ENDPOINT:
        endpoint().fault_file.write_text(planted)
        arguments += ["--mode=eager", f"--endpoint={endpoint().url}"]
    else:
        arguments += [f"--mode={mode}"]
    arguments += [f"--check={requirement}" for requirement in requirements]
    with (
        tempfile.TemporaryDirectory() as report,
        mock.patch.dict(os.environ, PLANTED_FAULT=planted),
        mock.patch.dict(CPU.limits.lacks),
        mock.patch.dict(CPU.limits.quantizations_lacked, clear=True),
        mock.patch.object(pytest, "main", partial(pytest.main, plugins=list(plugins))),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        if planted.startswith("fp8-cache-"):  # The emulation needs no AVX-512.
            CPU.limits.lacks.pop("fp8-kv-cache", None)
        if planted.startswith("sleep-"):
            CPU.limits.lacks.pop("sleep")
        arguments += [] if steers(requirements[0]) else ["--no-shipped-failures"]
        status = cli.main([*arguments, f"--report={report}"])
        if status >= cli.COULD_NOT_ASK:
            raise RuntimeError(f"The suite could not be asked: {arguments}\n{printed.getvalue()}")
        lines = map(json.loads, Path(report, "results.jsonl").read_text().splitlines())
    return {line["id"].rpartition("/")[2]: line for line in lines if line["type"] == "case"}
