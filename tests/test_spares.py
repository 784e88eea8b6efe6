"""A spare must differ from a spawned process in nothing but the imports that it has."""

import json
import subprocess
import sys

PROGRAM = """
import json, multiprocessing, os, sys
import colorsys
from vllm_conformance.process.spares import spawn_from_spares
import worker

spawn_from_spares(3, lambda: os.environ.update(PREPARED="yes"))
os.environ["SET_LATER"] = "yes"
del os.environ["REMOVED_LATER"]
worker.changed_later = True
context, seen = multiprocessing.get_context("spawn"), []
for ending in sys.argv[1:]:
    ours, theirs = context.Pipe()
    process = context.Process(target=worker.report, args=(theirs, ending))
    process.start()
    theirs.close()
    facts = ours.recv()
    process.join()
    seen.append(facts | {"status": process.exitcode})
print(json.dumps(seen))
"""
WORKER = """
import ctypes, os, signal, sys

changed_later = False

def report(connection, ending):
    variables = [name for name in ("PREPARED", "SET_LATER", "REMOVED_LATER") if name in os.environ]
    connection.send({"imported": "colorsys" in sys.modules, "variables": variables, "changed": changed_later})
    if ending == "has a destructor":
        libc = ctypes.CDLL(None)
        libc.strdup.restype = ctypes.c_void_p
        libc.__cxa_atexit(libc.unlink, ctypes.c_void_p(libc.strdup(b"shared-memory")), None)
    if ending == "raises":
        raise ValueError("from the worker")
    if ending == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
"""


def spawned(folder, monkeypatch, *endings):
    (folder / "worker.py").write_text(WORKER)
    monkeypatch.setenv("REMOVED_LATER", "yes")
    # The output's pipes close only once each spare has ended, used or not.
    done = subprocess.run([sys.executable, "-c", PROGRAM, *endings], cwd=folder, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr.decode()


def test_a_spare_has_the_imports_and_the_new_environment_but_no_later_state(tmp_path, monkeypatch):
    seen, errors = spawned(tmp_path, monkeypatch, "returns")
    assert seen == [{"imported": True, "variables": ["PREPARED", "SET_LATER"], "changed": False, "status": 0}]
    assert not errors


def test_a_spare_runs_the_destructors_of_native_libraries(tmp_path, monkeypatch):
    (left := tmp_path / "shared-memory").touch()
    [seen], _ = spawned(tmp_path, monkeypatch, "has a destructor")
    assert (seen["imported"], seen["status"], left.exists()) == (True, 0, False)


def test_spares_end_as_spawned_processes_do_and_later_ones_are_spawned(tmp_path, monkeypatch):
    seen, errors = spawned(tmp_path, monkeypatch, *["returns", "raises", "dies"] * 2)
    assert [each["status"] for each in seen] == [0, 1, -9] * 2
    assert [each["imported"] for each in seen] == [True] * 3 + [False] * 3
    assert errors.count("ValueError: from the worker") == 2
