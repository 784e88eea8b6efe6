"""The launcher that imports vLLM once, so that the engines forked from it need not."""

from __future__ import annotations

import os
import re
import threading
from pathlib import Path

from vllm_conformance.engine.child.stack import inspect_stack
from vllm_conformance.engine.protocol import (
    HoldDevice,
    ImporterQuestion,
    ImportForForks,
    InspectStack,
    ProbeToolchain,
    Survey,
)
from vllm_conformance.internals.toolchain import probe_toolchain
from vllm_conformance.process.launcher import LauncherService, importing
from vllm_conformance.process.protocol import LauncherQuestion


class Importer(LauncherService):
    questions = LauncherQuestion | ImporterQuestion

    def answer(self, question: LauncherQuestion | ImporterQuestion) -> object:
        match question:
            case InspectStack():
                with importing():
                    return inspect_stack()
            case Survey():
                from vllm_conformance.engine.child.survey import survey

                return survey()
            case ImportForForks():
                with importing():
                    from vllm_conformance.internals import installed

                    installed.preload()
                return not _open_devices() and threading.active_count() == 1
            case HoldDevice():
                from vllm_conformance.internals import installed

                return installed.free_bytes_once_opened()
            case ProbeToolchain(cache):
                probe_toolchain(cache)
                return None
        return super().answer(question)


def _open_devices() -> list[str]:
    files = (os.path.realpath(each) for each in Path("/proc/self/fd").iterdir())
    return [file for file in files if re.match(r"/dev/(?!null|zero|u?random|pts/|tty|shm/)", file)]
