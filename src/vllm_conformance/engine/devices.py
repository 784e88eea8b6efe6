"""Hands out the devices, whichever workers and runs share the machine."""

from __future__ import annotations

import fcntl
import re
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import BinaryIO

from vllm_conformance.backends import Backend
from vllm_conformance.process.progress import Waiting

MOST_SHARERS = 64


@contextmanager
def claim(
    backend: Backend,
    present: Sequence[str],
    count: int,
    environment: Mapping[str, str],
    waiting: Waiting,
    sharers: int = 1,
) -> Iterator[dict[str, str]]:
    """Wait for `count` devices with room, and give the variable that confines a process to them.

    A device has room for `sharers` engines. One that shares with nobody waits until it is empty.
    """
    if is_host(backend):
        yield {}
        return
    variables = [backend.device_env, *backend.device_env_aliases] if backend.device_env else []
    named = next((environment[name] for name in variables if environment.get(name, "all") not in ("", "all")), "")
    # Without a variable, an engine takes all that there is.
    visible = named.replace(",", " ").split() or (present if variables else ["0"])
    count = min(count, len(visible))
    while True:
        with ExitStack() as locks:
            held: list[str] = []
            # Every device gets an engine before any gets another.
            for place, device in product(range(sharers), visible):
                wanted = _locks_for(f"{backend.name}-{device}", place, sharers)
                if len(held) < count and device not in held and _take(locks, wanted):
                    held.append(device)
            if len(held) == count:
                yield dict.fromkeys(variables, ",".join(held)) if count < len(visible) else {}
                return
        waiting()
        time.sleep(1)


@contextmanager
def turn_to_hold_and_wait(backend: Backend, waiting: Waiting) -> Iterator[None]:
    """Two engines that each hold a device, and each want a second engine beside them, would wait for ever."""
    with ExitStack() as locks:
        while not (is_host(backend) or _take(locks, {f"{backend.name}-second-engine": fcntl.LOCK_EX})):
            waiting()
            time.sleep(1)
        yield


def is_host(backend: Backend) -> bool:
    return backend.device_type == "cpu" and not backend.device_env


def _locks_for(device: str, place: int, sharers: int) -> dict[str, int]:
    if sharers == 1:
        return {device: fcntl.LOCK_EX}
    return {device: fcntl.LOCK_SH, f"{device}-place{place}": fcntl.LOCK_EX}


def _take(locks: ExitStack, wanted: Mapping[str, int]) -> bool:
    """All of them or none."""
    with ExitStack() as taken:
        for name, kind in wanted.items():
            try:
                fcntl.flock(taken.enter_context(_lock_file(name)), kind | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
        locks.push(taken.pop_all())
    return True


def _lock_file(name: str) -> BinaryIO:
    path = Path(tempfile.gettempdir(), f"vllm-conformance-device-{re.sub(r'[^A-Za-z0-9-]', '_', name)}.lock")
    # Other users of the machine must be able to take it too, and may not ask to create a file that is not theirs.
    with suppress(FileExistsError):
        path.touch(exist_ok=False)
        path.chmod(0o666)
    return path.open("rb")
