"""A killed engine leaves no shared memory behind, and takes none of another process's."""

import mmap
import os
import sys
import uuid
from pathlib import Path

from running import wait_for

from vllm_conformance.process.supervision import Launcher

MAPS = """
import mmap, signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
maps = []
for path in sys.argv[1:]:
    with open(path, "w+b") as file:
        file.truncate(64)
        maps.append(mmap.mmap(file.fileno(), 64))
print("mapped", flush=True)
time.sleep(600)
"""


def test_only_the_segments_that_were_a_killed_childs_alone_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr("vllm_conformance.process.supervision.GRACE_SECONDS", 2)
    own, shared, older, strangers = files = [Path("/dev/shm", f"vc-test-{uuid.uuid4().hex}") for _ in range(4)]
    older.touch()
    launcher, log = Launcher(os.environ, tmp_path / "launcher.log"), tmp_path / "child.log"
    try:
        child = launcher.execute([sys.executable, "-c", MAPS, *map(str, (own, shared, older))], os.environ, log)
        wait_for(log.read_text)
        strangers.touch()
        with shared.open("r+b") as file, mmap.mmap(file.fileno(), 64):
            child.end()
        assert [file.exists() for file in files] == [False, True, True, True]
    finally:
        launcher.close()
        for file in files:
            file.unlink(missing_ok=True)
