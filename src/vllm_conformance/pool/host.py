"""The launchers of one pytest process, and what they found installed."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from vllm_conformance.backends import Backend, backend_for
from vllm_conformance.core.errors import EngineFailure, SuiteError
from vllm_conformance.core.facts import Stack
from vllm_conformance.engine import devices
from vllm_conformance.engine.protocol import (
    IMPORT_SECONDS,
    IMPORTER,
    HoldDevice,
    ImportForForks,
    InspectStack,
    ProbeToolchain,
)
from vllm_conformance.process.progress import Waiting, patiently
from vllm_conformance.process.supervision import Child, Launcher, log_tail
from vllm_conformance.reference import client
from vllm_conformance.specs.sizes import LEAST_DEVICE_BYTES


class Host:
    _shared: Host | None = None

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="vc-"))
        self._environment = environment
        self._bare: Launcher | None = None
        self._importer: Launcher | None = None
        self._stack: Stack | None = None
        self._toolchain_probed = False
        # For a backend that does not say that it is forkable: an import's environment and its process.
        self._on_trial: tuple[Mapping[str, str], Launcher] | None = None
        self._proved: Launcher | None = None
        self._may_fork = True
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

    def reader(self) -> Launcher:
        return self._importer or self.bare()

    def launcher_for(
        self, backend: Backend, has_switches: bool, environment: Mapping[str, str], waiting: Waiting
    ) -> Launcher:
        """One that has imported vLLM under this environment, if its forks can boot. Switches may be read by then."""
        if self._importer and not has_switches:
            return self._importer
        if not self._may_fork or backend.forkable:
            return self.bare()
        if not (self._on_trial and self._on_trial[0] == environment):
            self._close_trial()
            importer = Launcher(environment, self.scratch / "trial.log", IMPORTER)
            self._on_trial = environment, importer
            try:
                is_clean = importer.ask(ImportForForks(), IMPORT_SECONDS, waiting)
            except (EngineFailure, SuiteError):
                is_clean = False
            if not is_clean:
                self.stop_forking()
        return self._on_trial[1] if self._on_trial else self.bare()

    def doubts(self, launcher: Launcher) -> bool:
        """Whether a failed boot may be due to the fork, since none from there has worked yet."""
        return bool(self._on_trial and launcher is self._on_trial[1] and launcher is not self._proved)

    def has_booted_from(self, launcher: Launcher) -> None:
        self._proved = launcher

    def stop_forking(self) -> None:
        self._may_fork = False
        self._close_trial()

    def _close_trial(self) -> None:
        if self._on_trial:
            self._on_trial[1].close()
        self._on_trial = None

    def room_on_devices(self, deadline: float) -> tuple[int, int]:
        """The devices, and the tiny engines that one can hold. A driver may let only one process open it."""
        stack = self.stack(deadline)
        if not (backend := backend_for(stack.platform_classes)):
            return 0, 1
        if devices.is_host(backend):
            return os.cpu_count() or 1, 1
        with devices.claim(backend, stack.devices, 1, self._environment, patiently) as confined:
            environment, log = {**self._environment, **confined}, self.scratch / "device.log"
            pair = [self.bare().fork(IMPORTER, environment, log) for _ in range(2)]
            try:
                free = min(each.ask(HoldDevice(), IMPORT_SECONDS) for each in pair)
            except (EngineFailure, SuiteError):
                free = 0
            for each in pair:
                each.end(gently=False)
        # Without a variable that picks one, an engine takes all the devices.
        count = max(1, stack.device_count) if backend.device_env else 1
        return count, max(1, min(devices.MOST_SHARERS, free // max(LEAST_DEVICE_BYTES, stack.device_memory // 10)))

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
        self._close_trial()
        for launcher in filter(None, (self._bare, self._importer)):
            launcher.close()
        shutil.rmtree(self.scratch, ignore_errors=True)


def absence(backend: Backend, stack: Stack) -> str | None:
    """Why the backend cannot run here; None if it can."""
    active = backend_for(stack.platform_classes)
    if active and backend.name in (active.name, *active.bases):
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
