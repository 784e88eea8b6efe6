"""The launchers of one pytest process, and what they found installed."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from vllm_conformance.backends import Backend, backend_for
from vllm_conformance.core.errors import EngineFailure, SuiteError
from vllm_conformance.core.facts import Stack
from vllm_conformance.engine.protocol import InspectStack, ProbeToolchain
from vllm_conformance.process.progress import Waiting, patiently
from vllm_conformance.process.supervision import Child, Launcher, log_tail
from vllm_conformance.reference import client

IMPORTER = "vllm_conformance.engine.child.importer:Importer"


class Host:
    _shared: Host | None = None

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="vc-"))
        self._environment = environment
        self._bare: Launcher | None = None
        self._importer: Launcher | None = None
        self._stack: Stack | None = None
        self._toolchain_probed = False
        # Left by an earlier run on a shared host, with its imports done.
        self.idle_reference: Child | None = None

    @classmethod
    def open(cls, environment: Mapping[str, str]) -> Host:
        return cls._shared or cls(environment)

    @classmethod
    @contextmanager
    def shared(cls, environment: Mapping[str, str]) -> Iterator[None]:
        """Let several runs in this process share one import of vLLM."""
        cls._shared = host = cls(environment)
        try:
            yield
        finally:
            cls._shared = None
            host.close()

    def bare(self) -> Launcher:
        """Its forks have imported nothing."""
        self._bare = self._bare or Launcher(self._environment, self.scratch / "launcher.log")
        return self._bare

    def reference_process(self, environment: Mapping[str, str]) -> Child:
        idle, self.idle_reference = self.idle_reference, None
        return idle or self.bare().fork(client.SERVICE, environment, self.scratch / "reference.log")

    def stack(self, deadline: float, waiting: Waiting = patiently) -> Stack:
        if self._stack is None:
            self._importer = importer = Launcher(self._environment, self.scratch / "import.log", IMPORTER)
            try:
                self._stack = importer.ask(InspectStack(), deadline, waiting)
            except (EngineFailure, SuiteError) as failure:
                self._stack = Stack((), {}, import_error=f"{failure}\n{log_tail(importer.log)}")
            backend = backend_for(self._stack.platform_classes)
            if not (backend and backend.forkable):  # It may hold the device.
                importer.close()
                self._importer = None
        return self._stack

    def launcher_for(self, backend: Backend, mode_environment: Mapping[str, str]) -> Launcher:
        # A mode's switches may be read when vLLM is imported.
        return self._importer if self._importer and backend.forkable and not mode_environment else self.bare()

    def probe_toolchain(self, cache: str, deadline: float, waiting: Waiting) -> None:
        if self._importer and not self._toolchain_probed:
            self._toolchain_probed = True
            try:
                self._importer.ask(ProbeToolchain(cache), deadline, waiting)
            except EngineFailure:  # No engine is to blame. Each imports vLLM for itself from now on.
                self._importer.close()
                self._importer = None

    def close(self) -> None:
        if self is Host._shared:
            return
        for launcher in filter(None, (self._bare, self._importer)):
            launcher.close()
        shutil.rmtree(self.scratch, ignore_errors=True)


def absence(backend: Backend, stack: Stack) -> str | None:
    """Why the backend cannot run here; None if it can."""
    active = backend_for(stack.platform_classes)
    if active and active.name == backend.name:
        return None
    # Any plugin can be run as if it had no declaration.
    if active and backend.name == "generic" and not stack.platform_classes[0].startswith("vllm."):
        return None
    if active and active.name == "generic" and not set(backend.platforms).isdisjoint(stack.platform_classes):
        return None
    if stack.import_error:
        return f"vLLM does not import: {stack.import_error}"
    if not active:
        return "vLLM finds no platform on this machine."
    return f"vLLM's active platform is {stack.platform_classes[0]}, which is backend {active.name}."
