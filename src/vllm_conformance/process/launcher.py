"""The parent of every other child. A subclass may import a library once, so that its forks need not."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import os
import pkgutil
import shutil
import signal
import socket
import sys
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from vllm_conformance.process.protocol import End, Execute, ExitStatus, Fork, LauncherQuestion
from vllm_conformance.process.segments import Segments
from vllm_conformance.process.service import Service

SET_PARENT_DEATH_SIGNAL = 1
FIRST_TO_BE_KILLED = "1000"


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Modules live as long as the process, and searching them for garbage is a fifth of importing vLLM."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class LauncherService(Service):
    questions: ClassVar[Any] = LauncherQuestion

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._children: dict[int, Segments] = {}
        self._started_with = dict(os.environ)

    def answer(self, question: LauncherQuestion) -> object:
        match question:
            case Fork(service, environment, log):
                variables = {os.fsdecode(name): os.fsdecode(value) for name, value in environment.items()}
                return self.fork(service, variables, os.fsdecode(log))
            case Execute(command, environment, log):
                return self.execute(command, environment, log)
            case ExitStatus(pid):
                self._children[pid].note(pid)
                return self.exit_status(pid)
            case End(pid, grace):
                self.end(pid, grace)
                return None

    def fork(self, service: str, environment: dict[str, str], log: str) -> int:
        with socket.socket(fileno=os.dup(self.connection.fileno())) as channel:
            _, [descriptor], _, _ = socket.recv_fds(channel, 1, 1)
        sys.stdout.flush()
        segments, pid = Segments(), os.fork()
        if not pid:
            self._become(service, environment, log, descriptor)
        os.close(descriptor)
        return self._adopt(pid, segments)

    def execute(self, command: list[bytes], environment: dict[bytes, bytes], log: bytes) -> int:
        output = [(os.POSIX_SPAWN_OPEN, 1, log, os.O_WRONLY | os.O_APPEND, 0), (os.POSIX_SPAWN_DUP2, 1, 2)]
        segments = Segments()
        # A group of its own, as conda's Python cannot spawn into a new session.
        pid = os.posix_spawn(command[0], command, environment, file_actions=output, setpgroup=0)
        return self._adopt(pid, segments)

    def _adopt(self, pid: int, segments: Segments) -> int:
        self._children[pid] = segments
        # Some faults of vLLM take all the host's memory, and Linux must then end the engine and no bystander.
        with contextlib.suppress(OSError):
            Path(f"/proc/{pid}/oom_score_adj").write_text(FIRST_TO_BE_KILLED)
        return pid

    def _become(self, service: str, environment: dict[str, str], log: str, descriptor: int) -> NoReturn:
        status = 1
        try:
            os.setsid()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            self.connection.close()
            os.set_inheritable(descriptor, False)
            output = os.open(log, os.O_WRONLY | os.O_APPEND)
            os.dup2(output, 1)
            os.dup2(output, 2)
            # Variables that importing vLLM set stay, as they would in a process of its own.
            for name in self._started_with.keys() - environment.keys():
                os.environ.pop(name, None)
            os.environ.update(environment.items() - self._started_with.items())
            with importing():
                service_class = pkgutil.resolve_name(service)
            service_class(Connection(descriptor)).serve()
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            os._exit(status)

    def exit_status(self, pid: int) -> int | None:
        # The child stays unreaped until `end`, so that its id cannot pass to a stranger's process.
        ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if ended is None:
            return None
        return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status

    def end(self, pid: int, grace: float) -> None:
        deadline, segments = time.monotonic() + grace, self._children[pid]
        segments.note(pid)
        # Anything from pytest at this point means that it has hung up, and waits no longer.
        while self.exit_status(pid) is None and time.monotonic() < deadline and not self.connection.poll():
            time.sleep(0.01)
        os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        del self._children[pid]
        os.waitpid(pid, 0)
        segments.remove(pid)

    def close(self) -> None:
        for pid in list(self._children):
            self.end(pid, grace=0)


def main(service: str, descriptor: int, parent: int, scratch: str) -> NoReturn:
    launcher: Service | None = None

    def leave(*_: object) -> NoReturn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if launcher:
            launcher.close()
        time.sleep(0.02)  # A dying parent hangs up a moment before it is gone.
        if os.getppid() != parent and Path(scratch).name.startswith("vc-"):
            shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)

    # While it imports, it would not notice that its parent has hung up.
    signal.signal(signal.SIGTERM, leave)
    ctypes.CDLL(None).prctl(SET_PARENT_DEATH_SIGNAL, signal.SIGTERM)
    if os.getppid() != parent:
        leave()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    os.set_inheritable(descriptor, False)
    launcher = started = pkgutil.resolve_name(service)(Connection(descriptor))
    started.serve()
    leave()
