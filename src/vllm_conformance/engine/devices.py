"""Gives each engine devices of its own, whichever workers and runs share the machine."""

from __future__ import annotations

import re
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock

from vllm_conformance.backends import Backend


@contextmanager
def claim(
    backend: Backend, present: Sequence[str], count: int, environment: Mapping[str, str], waiting: Callable[[], None]
) -> Iterator[dict[str, str]]:
    """Wait for `count` free devices, and give the variable that confines a process to them."""
    if backend.device_type == "cpu" and not backend.device_env:
        yield {}
        return
    variables = [backend.device_env, *backend.device_env_aliases] if backend.device_env else []
    named = next((environment[name] for name in variables if environment.get(name, "all") not in ("", "all")), "")
    # Without a variable, an engine takes all that there is.
    visible = named.replace(",", " ").split() or (present if variables else ["0"])
    count = min(count, len(visible))
    while True:
        with ExitStack() as locks:
            free = (device for device in visible if _lock(locks, f"{backend.name}-{device}"))
            held = [device for _, device in zip(range(count), free, strict=False)]
            if len(held) == count:
                yield dict.fromkeys(variables, ",".join(held)) if count < len(visible) else {}
                return
        waiting()
        time.sleep(1)


def _lock(locks: ExitStack, name: str) -> bool:
    path = Path(tempfile.gettempdir(), f"vllm-conformance-device-{re.sub(r'[^A-Za-z0-9-]', '_', name)}.lock")
    try:
        # Other users of the machine must be able to take it too.
        locks.enter_context(filelock.FileLock(path, timeout=0, mode=0o666))
    except filelock.Timeout:
        return False
    return True
