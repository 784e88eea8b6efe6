"""Engines that crash, hang or do not boot, and runs that are cut short."""

import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from running import (
    COMMAND,
    LLAMA_EAGER,
    PLANTED,
    ROOT,
    by_requirement,
    cases,
    checks,
    environment,
    records,
    suite,
    wait_for,
)

from vllm_conformance.process.supervision import Launcher

AROUND_THE_FAULT = checks("batch.single", "sampling.frequency-penalty-tokens", "mode.execution")


def planted(fault, **variables):
    return environment(PLANTED, PLANTED_FAULT=fault, **variables)


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def statuses(report):
    return [case["status"] for case in cases(report).values()]


def test_a_crash_has_its_status_and_log_and_the_run_goes_on(tmp_path):
    result = suite("run", *LLAMA_EAGER, *AROUND_THE_FAULT, "--report", tmp_path, env=planted("decode-segfaults"))
    assert result.returncode == 1
    assert statuses(tmp_path) == ["pass", "crash", "pass"]
    crash = by_requirement(tmp_path)["sampling.frequency-penalty-tokens"]
    assert "Segmentation fault" in crash["message"]
    assert "Fatal Python error" in (tmp_path / crash["log"]).read_text()


def test_under_async_scheduling_a_crash_is_the_first_exception(tmp_path):
    env = environment(ROOT / "tests/rehearsal/async_cpu")
    suite("run", *LLAMA_EAGER, *checks("scheduling.chunked-seed"), "--report", tmp_path, env=env)
    assert records(tmp_path, "boot")[0]["resolved"]["async_scheduling"]
    [crash] = cases(tmp_path).values()
    # The next step would raise IndexError in the embedding.
    assert (crash["status"], crash["known"]) == ("crash", True)
    assert "CPU Generator does not use offset" in crash["message"]


def test_cases_that_share_their_requests_share_the_crash(tmp_path):
    words = [*LLAMA_EAGER, *checks("parity.prompt", "parity.decode"), "--report", tmp_path]
    suite("run", *words, env=planted("prompt-logprobs-exhaust-memory"))
    assert statuses(tmp_path) == ["crash", "crash"]
    assert all("out of memory" in case["message"] for case in cases(tmp_path).values())
    # The second boot tries the simplest prompts.
    assert len(records(tmp_path, "cell")) == 2


def test_a_host_without_memory_ends_a_child_before_any_bystander(tmp_path):
    launcher = Launcher(os.environ, tmp_path / "launcher.log")
    try:
        child = launcher.execute(["/bin/sleep", "600"], os.environ, tmp_path / "child.log")
        assert Path(f"/proc/{child.pid}/oom_score_adj").read_text() == "1000\n"
    finally:
        launcher.close()


@pytest.mark.long
def test_a_hang_times_out_and_leaves_no_process(tmp_path):
    pids, report = tmp_path / "pids", tmp_path / "report"
    words = [*LLAMA_EAGER, *checks("sampling.frequency-penalty-tokens", "mode.execution"), "--step-timeout=8"]
    result = suite("run", *words, "--report", report, env=planted("decode-hangs", PLANTED_PID_FILE=str(pids)))
    assert result.returncode == 1
    assert statuses(report) == ["timeout", "pass"]
    assert "planted_faults" in by_requirement(report)["sampling.frequency-penalty-tokens"]["message"]
    assert [alive(int(pid)) for pid in pids.read_text().split()] == [False, False]


def test_a_failed_boot_blocks_its_cases_and_is_tried_once(tmp_path):
    result = suite("run", *LLAMA_EAGER, *AROUND_THE_FAULT, "--report", tmp_path, env=planted("boot-raises"))
    assert result.returncode == 1
    assert statuses(tmp_path) == ["blocked"] * 3
    [log] = (tmp_path / "logs").glob("*.log")
    assert log.read_text().count("non-default args") == 1
    [boot] = records(tmp_path, "boot")
    assert (boot["arguments"]["enforce_eager"], boot["resolved"]) == (True, None)


def test_an_engine_that_can_serve_nothing_is_not_booted_for_each_case(tmp_path):
    suite("run", "--backend=cpu", "--model=jamba", "--mode=eager", *checks("parity", "sampling"), "--report", tmp_path)
    assert set(statuses(tmp_path)) == {"crash"}
    causes = ("selective_scan_fwd", "self.conv1d.weight.size(2)")  # Without AVX512-BF16, and with it.
    assert any(all(cause in case["message"] for case in cases(tmp_path).values()) for cause in causes)
    assert len(records(tmp_path, "cell")) == 2


@pytest.mark.parametrize(
    "ending",
    [signal.SIGINT, *(pytest.param(each, marks=pytest.mark.long) for each in (signal.SIGKILL, signal.SIGTERM))],
    ids=["ctrl-c", "kill", "term"],
)
def test_a_run_that_is_ended_leaves_no_process_and_a_readable_report(tmp_path, tmp_path_factory, ending):
    pids, report, scratch = tmp_path / "pids", tmp_path / "report", tmp_path_factory.mktemp("t")
    run = subprocess.Popen(
        [*COMMAND, "run", *LLAMA_EAGER, *AROUND_THE_FAULT, "--report", report],
        env=planted("decode-hangs", PLANTED_PID_FILE=str(pids), TMPDIR=str(scratch)),
        stdout=subprocess.DEVNULL,
        # A shell leaves Ctrl-C ignored in what it starts in the background.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        wait_for(lambda: pids.exists() and pids.read_text())
        descendants = [process.pid for process in psutil.Process(run.pid).children(recursive=True)]
        assert set(map(int, pids.read_text().split())) <= set(descendants)
    finally:
        run.send_signal(ending)
    assert run.wait(60) != 0
    wait_for(lambda: not any(map(alive, descendants)), 30)
    assert statuses(report) == ["pass"]
    assert len(records(report, "end")) == (ending != signal.SIGKILL)
    assert "non-default args" in next((report / "logs").glob("*.log")).read_text()
    assert not list(scratch.glob("vc-*"))
    assert suite("gate", report).returncode == 1


@pytest.mark.long
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM], ids=["kill", "term"])
def test_a_run_that_is_ended_while_vllm_imports_leaves_nothing_behind(tmp_path, tmp_path_factory, ending):
    began, scratch = tmp_path / "began", tmp_path_factory.mktemp("t")
    (tmp_path / "vllm.py").write_text(f"import time; open({str(began)!r}, 'w'); time.sleep(600)")
    words = [*COMMAND, "run", *LLAMA_EAGER, "--check=mode", "--report", tmp_path / "report"]
    run = subprocess.Popen(words, env=environment(tmp_path, TMPDIR=str(scratch)), stdout=subprocess.DEVNULL)
    try:
        wait_for(began.exists)
        descendants = [process.pid for process in psutil.Process(run.pid).children(recursive=True)]
    finally:
        run.send_signal(ending)
    assert run.wait(60) != 0
    wait_for(lambda: not any(map(alive, descendants)), 30)
    assert not list(scratch.glob("vc-*"))


@pytest.mark.long
def test_ctrl_c_during_a_boot_keeps_that_boots_log(tmp_path):
    pids, report = tmp_path / "pids", tmp_path / "report"
    run = subprocess.Popen(
        [*COMMAND, "run", *LLAMA_EAGER, "--check=mode", "--report", report],
        env=planted("boot-hangs", PLANTED_PID_FILE=str(pids)),
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        wait_for(lambda: pids.exists() and pids.read_text())
    finally:
        run.send_signal(signal.SIGINT)
    assert run.wait(60) == 2
    assert "non-default args" in next((report / "logs").glob("*.log")).read_text()
