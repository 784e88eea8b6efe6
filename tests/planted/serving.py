"""A real vLLM server on a tiny checkpoint, started as a user would start one for `--endpoint`."""

import contextlib
import io
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx

from vllm_conformance import cli

BOOT_SECONDS = 900


@dataclass(frozen=True)
class Served:
    url: str
    checkpoint: Path
    # Names the fault that the front end has from its next request on.
    fault_file: Path


@contextlib.contextmanager
def served(*arguments, **variables):
    with tempfile.TemporaryDirectory() as scratch, socket.create_server(("127.0.0.1", 0)) as free:
        port, log = free.getsockname()[1], Path(scratch, "log")
        free.close()
        server = Served(f"http://127.0.0.1:{port}", Path(scratch, "tiny"), Path(scratch, "fault"))
        server.fault_file.touch()
        with contextlib.redirect_stdout(io.StringIO()):
            assert cli.main(["checkpoint", "llama", str(server.checkpoint)]) == 0
        words = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", f"--model={server.checkpoint}"]
        words += ["--host=127.0.0.1", f"--port={port}", "--dtype=bfloat16", "--max-model-len=1280", "--enforce-eager"]
        words += [
            "--kv-cache-memory-bytes=200M",
            "--enable-scale-out",
            "--middleware=planted_faults.replanting.Replanting",
        ]
        own = {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])),
            "PLANTED_FAULT": "",
            "PLANTED_FAULT_FILE": str(server.fault_file),
            "OMP_NUM_THREADS": "1",
            "TORCHINDUCTOR_CACHE_DIR": scratch,
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
        }
        with log.open("w") as output:
            process = subprocess.Popen(
                [*words, *arguments],
                env=os.environ | own | variables,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            deadline = time.monotonic() + BOOT_SECONDS
            while not _is_up(server.url):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-4000:]
                time.sleep(0.5)
            yield server
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(15)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _is_up(url):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", trust_env=False).is_success
    return False
