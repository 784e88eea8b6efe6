"""Supervised child processes: each has a deadline, a log, and an end."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import psutil

from vllm_conformance.core.errors import Crash, SuiteError, Timeout
from vllm_conformance.core.paths import PACKAGE
from vllm_conformance.core.places import dumped_stack
from vllm_conformance.core.secrets import without_secrets
from vllm_conformance.process.progress import Waiting, patiently
from vllm_conformance.process.protocol import End, Execute, ExitStatus, Fork
from vllm_conformance.process.wire import Beat, Done, Question, Raised, Value, decode, encode

POLL_SECONDS = 0.5
# Time for an engine to release its device before its process group is killed.
GRACE_SECONDS = 15.0
# The package goes last on the path, so that it shadows nothing in the user's stack. The current folder
# goes off it, or a vLLM source tree there would replace the installed vLLM.
BOOTSTRAP = (
    "import sys; sys.path = [p for p in sys.path if p] + [sys.argv[1]]; "
    "from vllm_conformance.process.launcher import main; main(sys.argv[2], *map(int, sys.argv[3:5]), sys.argv[5])"
)
COMPILERS = ("ninja", "nvcc", "hipcc", "icpx", "cc1plus", "ptxas")
OUT_OF_MEMORY = "out of memory"
PLAIN_LAUNCHER = "vllm_conformance.process.launcher:LauncherService"


class Peer:
    """One end of a conversation with a process. What that process raises is raised here."""

    pid: int

    def __init__(self, connection: Connection, log: Path) -> None:
        self.connection = connection
        self.log = log
        self._kills = _kills_for_memory()

    def exit_status(self) -> int | None:
        raise NotImplementedError

    def ask(
        self, question: Question[Value], deadline: float, waiting: Waiting = patiently, to_build: float = 0
    ) -> Value:
        self.send(question)
        return self.receive(question, deadline, waiting, to_build)

    def send(self, question: Question[Value]) -> None:
        try:
            self.connection.send_bytes(encode(question))
        except OSError:
            raise self._death() from None

    def receive(
        self, question: Question[Value], deadline: float, waiting: Waiting = patiently, to_build: float = 0
    ) -> Value:
        """Wait for the answer. The deadline is for silence: each heartbeat starts it again.

        So does a compiler that is found at work then, for up to `to_build` seconds after the last heartbeat.
        """
        heard = beaten = time.monotonic()
        while True:
            is_overdue = waiting(time.monotonic() - heard)
            if self.connection.poll(POLL_SECONDS):
                try:
                    reply = decode(self.connection.recv_bytes(), Done | Raised | Beat)
                except (EOFError, OSError):
                    raise self._death() from None
                if not isinstance(reply, Beat):
                    value: Value = reply.opened(question.value_type())
                    return value
                heard = beaten = time.monotonic()
            elif self.exit_status() is not None and not self.connection.poll():
                # Its own children may hold the connection open.
                raise self._death()
            elif is_overdue or time.monotonic() - heard > deadline:
                is_building = time.monotonic() - beaten < to_build and _runs_a_compiler(self.pid)
                # A boot has no heartbeat, and only its work shows that it goes on.
                if is_building or (is_overdue and not to_build and is_at_work(self.pid)):
                    heard = time.monotonic()
                    continue
                silence = time.monotonic() - beaten if is_overdue else heard - beaten + deadline
                os.kill(self.pid, signal.SIGUSR1)  # It writes its stacks to the log.
                time.sleep(POLL_SECONDS)
                raise Timeout("The engine hung.", f"It was silent for {silence:.4g} s.")

    def _death(self) -> Crash:
        time.sleep(POLL_SECONDS)
        status = self.exit_status()
        how = f"exit status {status}"
        if status is not None and status < 0:
            how = signal.strsignal(-status) or f"signal {-status}"
        hint = " Linux sends that signal when the host runs out of memory." if status == -signal.SIGKILL else ""
        culprit = OUT_OF_MEMORY if hint and _kills_for_memory() > self._kills else how
        return Crash("The engine's process died.", f"Cause: {how}.{hint}", culprits=(culprit,))


def _kills_for_memory() -> int:
    with contextlib.suppress(OSError, IndexError):
        return int(re.findall(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE)[0])
    return 0


def _runs_a_compiler(pid: int) -> bool:
    """Without a warmup, a library such as FlashInfer builds its kernels inside a step, for minutes."""
    with contextlib.suppress(psutil.Error):
        return any(each.name() in COMPILERS for each in psutil.Process(pid).children(recursive=True))
    return False


def is_at_work(pid: int) -> bool:
    def processor_seconds() -> float:
        parent = psutil.Process(pid)
        return float(sum(sum(each.cpu_times()[:4]) for each in (parent, *parent.children(recursive=True))))

    with contextlib.suppress(psutil.Error):
        before = processor_seconds()
        time.sleep(4 * POLL_SECONDS)
        return processor_seconds() - before > 0.05
    return True


def log_tail(log: Path, lines: int = 12, matching: str = "") -> str:
    """The last lines that match, or the last of all if none does. Of a dumped stack, the innermost calls."""
    text = log.read_text(encoding="utf-8", errors="replace")
    written = text.splitlines()
    chosen = ([line for line in written if re.search(matching, line)] or written)[-lines:]
    if dump := dumped_stack(text):
        chosen = [line for line in dump if "<frozen " not in line][:lines]
    return "\n".join(f"  | {without_secrets(line)[:300]}" for line in chosen)


def _encoded(environment: Mapping[str, str]) -> dict[bytes, bytes]:
    return {os.fsencode(name): os.fsencode(value) for name, value in environment.items()}


class Launcher(Peer):
    """Forks the other children, and kills them all when this process goes, however it goes."""

    def __init__(self, environment: Mapping[str, str], log: Path, service: str = PLAIN_LAUNCHER) -> None:
        ours, theirs = Pipe()
        super().__init__(ours, log)
        with log.open("ab") as output, theirs:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-c",
                    BOOTSTRAP,
                    str(PACKAGE.parent),
                    service,
                    *map(str, (theirs.fileno(), os.getpid(), log.parent)),
                ],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.pid = self._process.pid

    def exit_status(self) -> int | None:
        return self._process.poll()

    def fork(self, service: str, environment: Mapping[str, str], log: Path) -> Child:
        ours, theirs = Pipe()
        log.touch()
        question = Fork(service, _encoded(environment), os.fsencode(log))
        self.send(question)
        with theirs, socket.socket(fileno=os.dup(self.connection.fileno())) as channel:
            socket.send_fds(channel, [b"."], [theirs.fileno()])
        return Child(ours, log, self, self.receive(question, GRACE_SECONDS * 4))

    def execute(self, command: Sequence[str], environment: Mapping[str, str], log: Path) -> Executable:
        log.touch()
        return Executable(
            self, self.manage(Execute([*map(os.fsencode, command)], _encoded(environment), os.fsencode(log)))
        )

    def manage(self, question: Question[Value]) -> Value:
        try:
            return self.ask(question, GRACE_SECONDS * 4)
        except (Crash, Timeout) as failure:
            raise SuiteError("The suite's launcher process was lost.", log_tail(self.log)) from failure

    def close(self) -> None:
        self.connection.close()
        try:
            self._process.wait(3)
        except subprocess.TimeoutExpired:  # Still importing, so it has forked nothing.
            os.killpg(self.pid, signal.SIGKILL)
            self._process.wait()


class Child(Peer):
    def __init__(self, connection: Connection, log: Path, launcher: Launcher, pid: int) -> None:
        super().__init__(connection, log)
        self._launcher = launcher
        self.pid = pid

    def exit_status(self) -> int | None:
        return self._launcher.manage(ExitStatus(self.pid))

    def end(self, gently: bool = True) -> None:
        self.connection.close()
        self._launcher.manage(End(self.pid, GRACE_SECONDS if gently else 0))


@dataclass(frozen=True)
class Executable:
    """A child that holds no conversation with this process."""

    launcher: Launcher
    pid: int

    def exit_status(self) -> int | None:
        return self.launcher.manage(ExitStatus(self.pid))

    def end(self) -> None:
        """It is always asked first, as a server's workers hold devices."""
        os.kill(self.pid, signal.SIGTERM)
        self.launcher.manage(End(self.pid, GRACE_SECONDS))
