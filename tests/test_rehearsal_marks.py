"""A report that was made under a stand-in says so, and the stand-ins keep to loopback."""

import os
import runpy
import subprocess
import sys

import pytest
from report_builders import LLAMA, case, environment, write_report
from running import ROOT

from vllm_conformance import cli
from vllm_conformance.backends import known_backends
from vllm_conformance.core.cpu import cpu_flags
from vllm_conformance.engine.child import stack

STAND_IN = runpy.run_path(str(ROOT / "tests" / "rehearsal" / "stand_in.py"))


@pytest.fixture
def rehearsed(tmp_path):
    return write_report(tmp_path, [case(LLAMA)], extra=[environment() | {"rehearsal": "a cardboard card"}])


@pytest.mark.parametrize("view", ["terminal", "markdown", "html", "junit"])
def test_every_view_says_rehearsal(rehearsed, capsys, view):
    assert cli.main(["show", str(rehearsed), "--format", view]) == 0
    shown = capsys.readouterr().out
    assert "(rehearsal)" in shown if view == "junit" else "a rehearsal with a cardboard card" in shown


def test_a_rehearsal_can_hold_and_is_never_conformant(rehearsed, capsys):
    assert cli.main(["gate", str(rehearsed)]) == 0
    assert "Conformant: no (the evidence is a rehearsal with a cardboard card" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("backend", "variable", "value"),
    [
        ("cpu", "VC_REHEARSAL", "anything"),
        ("cpu", "TRITON_INTERPRET", "1"),
        ("tpu", "JAX_PLATFORMS", "cpu"),
        ("hpu", "VLLM_USE_FAKE_HPU", "1"),
    ],
)
def test_a_plugins_own_stand_in_is_a_rehearsal_too(monkeypatch, backend, variable, value):
    assert not stack._stand_in(known_backends()[backend])
    monkeypatch.setenv(variable, value)
    assert stack._stand_in(known_backends()[backend])


@pytest.mark.parametrize(
    ("event", "arguments"),
    [
        ("socket.getaddrinfo", lambda host: (host, 80)),
        ("socket.gethostbyname", lambda host: (host.encode(),)),
        ("socket.connect", lambda host: (None, (host, 80))),
        ("socket.sendto", lambda host: (None, (host, 53))),
    ],
)
def test_the_guard_refuses_any_host_but_loopback(event, arguments):
    """The hook is called by hand, so no socket is opened."""
    STAND_IN["refuse_other_hosts"](event, arguments("127.0.0.1"))
    with pytest.raises(PermissionError, match=r"elsewhere\.invalid"):
        STAND_IN["refuse_other_hosts"](event, arguments("elsewhere.invalid"))


@pytest.mark.skipif("avx512f" not in cpu_flags(), reason="the host has no instructions to hide")
def test_a_masked_cpu_reaches_the_suite_under_pytest(tmp_path):
    (tmp_path / "test_flags.py").write_text(
        "from vllm_conformance.backends.cpu import CPU\n"
        "from vllm_conformance.core.cpu import cpu_flags\n"
        "def test_flags():\n"
        "    assert {flag for flag in cpu_flags() if 'avx' in flag} == {'avx', 'avx2'}\n"
        "    assert 'fp8-kv-cache' in CPU.limits.lacks\n"
    )
    masked = {"PYTHONPATH": str(ROOT / "tests" / "rehearsal" / "masked_cpu"), "VC_INSTRUCTIONS": "avx2"}
    subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, env=os.environ | masked, check=True)
