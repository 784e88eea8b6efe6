"""A backend that does not say that it is forkable is tried, on real vLLM."""

from dataclasses import replace

import pytest
from running import LLAMA_EAGER, PLANTED, records

from vllm_conformance import cli
from vllm_conformance.backends import known_backends
from vllm_conformance.pool.host import Host


@pytest.mark.parametrize(("spoilt", "forks"), [("", True), pytest.param("forks", False, marks=pytest.mark.long)])
def test_engines_are_forked_once_one_fork_has_booted_and_else_start_anew(tmp_path, monkeypatch, spoilt, forks):
    # It stands for a runtime that does not survive a fork.
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "def spoil():\n"
        "    if 'vllm' in sys.modules and not os.environ.get('VC_GRAPH_TAG'):\n"
        "        sys.modules['vllm'].LLM.__init__ = None\n"
        f"{'os.register_at_fork(after_in_child=spoil)' if spoilt else ''}\n"
    )
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{PLANTED}")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setitem(known_backends(), "cpu", replace(known_backends()["cpu"], forkable=False))
    launchers, has_booted_from = [], Host.has_booted_from

    def noting(host, launcher):
        launchers.append((launcher, launcher is not host.bare()))
        has_booted_from(host, launcher)

    monkeypatch.setattr(Host, "has_booted_from", noting)
    words = ["--check=mode.dtype", "--check=batch.max-num-seqs-1", "--jobs=1", f"--report={tmp_path / 'report'}"]
    assert cli.main(["run", *LLAMA_EAGER, *words]) == 0
    assert launchers == [(launchers[0][0], forks)] * 2
    assert all(boot["resolved"] for boot in records(tmp_path / "report", "boot"))
