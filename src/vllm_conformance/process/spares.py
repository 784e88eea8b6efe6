"""Forks that stand ready to become the processes that `multiprocessing` spawns, with the imports already done.

A spare is made before any work begins, and is then given what a spawned process gets: its command, the environment of
that moment, and its descriptors. So whatever the parent fails to pass on is missing here too.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import fcntl
import marshal
import multiprocessing.util
import os
import socket
import sys
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

SPAWN_FLAG = "--multiprocessing-fork"


def spawn_from_spares(count: int, prepare: Callable[[], None]) -> None:
    """The next `count` processes are spares, each of which calls `prepare`. Any later one is spawned as usual."""
    spares: list[tuple[int, Connection]] = []
    for _ in range(count):
        ours, theirs = Pipe()
        sys.stdout.flush()
        if not (pid := os.fork()):
            for connection in (ours, *(connection for _, connection in spares)):
                connection.close()
            _stand_by(theirs, prepare)
        theirs.close()
        spares.append((pid, ours))
    utilities: Any = multiprocessing.util
    spawn = utilities.spawnv_passfds

    def hand_over(program: bytes, command: Sequence[Any], descriptors: Sequence[int]) -> int:
        if not spares or command[-1] != SPAWN_FLAG:
            return int(spawn(program, command, descriptors))
        pid, connection = spares.pop()
        connection.send_bytes(marshal.dumps((command[-2], dict(os.environ), list(descriptors))))
        with socket.socket(fileno=os.dup(connection.fileno())) as channel:
            socket.send_fds(channel, [b"."], descriptors)
        connection.close()
        return pid

    utilities.spawnv_passfds = hand_over


def _stand_by(connection: Connection, prepare: Callable[[], None]) -> NoReturn:
    status: Any = 1
    try:
        atexit._clear()  # Those so far are the parent's.
        code, environment, numbers = marshal.loads(connection.recv_bytes())
        _take_descriptors(connection, numbers)
        os.environ.clear()
        os.environ.update(environment)
        sys.argv = ["-c", SPAWN_FLAG]
        prepare()
        exec(code, {})
    except EOFError:  # It was not needed.
        pass
    except SystemExit as ending:
        status = ending.code
    except BaseException:
        traceback.print_exc()
    finally:
        _leave(status)


def _leave(status: int) -> NoReturn:
    """Not by `os._exit` alone: it is a C++ destructor that frees the ranks' shared memory."""
    try:
        atexit._run_exitfuncs()
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        ctypes.PyDLL(None).exit(status)
    finally:
        os._exit(1)


def _take_descriptors(connection: Connection, numbers: Sequence[int]) -> None:
    """The pickled process refers to each by the number that it has in the parent."""
    with socket.socket(fileno=os.dup(connection.fileno())) as channel:
        _, received, _, _ = socket.recv_fds(channel, 1, len(numbers))
    connection.close()
    out_of_the_way = [fcntl.fcntl(each, fcntl.F_DUPFD, max(numbers) + 1) for each in received]
    for each in received:
        os.close(each)
    for each, number in zip(out_of_the_way, numbers, strict=True):
        os.dup2(each, number)
        os.close(each)
