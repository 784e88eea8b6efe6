"""Runs one engine at a time for a pytest process, and remembers which ones do not boot."""

from __future__ import annotations

import contextlib
import pickle
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vllm_conformance.backends import Backend
from vllm_conformance.core.errors import Blocked, EngineFailure, SuiteError, Unsupported
from vllm_conformance.core.paths import cache_root
from vllm_conformance.engine import devices
from vllm_conformance.engine.build_caches import compile_caches
from vllm_conformance.engine.driver import Driver, Launch
from vllm_conformance.engine.environment import FORCED, base_environment, graph_tag
from vllm_conformance.engine.facts import EngineFacts, Stack
from vllm_conformance.engine.protocol import Boot
from vllm_conformance.lab.boot_record import boot_record
from vllm_conformance.lab.host import Host, absence
from vllm_conformance.lab.running import Running
from vllm_conformance.lab.spec import MAX_LENGTH, EngineSpec
from vllm_conformance.oracle.reference import Reference
from vllm_conformance.process.progress import Progress
from vllm_conformance.process.supervision import log_tail
from vllm_conformance.reference.client import ReferenceClient
from vllm_conformance.reference.score_cache import ScoreCache

SetupArguments = Callable[[], Mapping[str, Any]]


@dataclass(frozen=True)
class Settings:
    seed: int = 0
    boot_timeout: float = 1800.0
    step_timeout: float = 300.0
    trust_remote_code: bool = False
    empty_caches: bool = False
    workers: int = 1


class Lab:
    def __init__(self, settings: Settings, say: Callable[[str], None]) -> None:
        self.settings = settings
        self.progress = Progress(say)
        self.environment = base_environment(settings.workers)
        self._host = Host.open(self.environment)
        self._scratch = Path(tempfile.mkdtemp(dir=self._host.scratch))
        self._references = ReferenceClient(
            lambda: self._host.reference_process(self.environment),
            self.progress,
            settings.seed,
            settings.trust_remote_code,
        )
        self._scores = ScoreCache(None if settings.empty_caches else cache_root() / "scores")
        self._running: Running | None = None
        self._records: list[dict[str, Any]] = []
        # What is known of the engines of the model in hand, by engine name.
        self.remembered: dict[tuple[str, Any], Any] = {}
        self._facts: dict[str, EngineFacts] = {}
        self._failed_boots: dict[str, str] = {}

    def stack(self) -> Stack:
        with self.progress.during("import", "importing vLLM") as waiting:
            return self._host.stack(self.settings.boot_timeout, waiting)

    def require_present(self, spec: EngineSpec) -> None:
        if spec.model.recipe and not self._failed_boots:
            self._references.begin(spec.model)
        if reason := absence(spec.backend, self.stack()):
            self._failed_boots[spec.name] = reason
            raise Blocked(f"Backend {spec.backend.name} is not available.\n{reason}\n{spec.backend.setup_hint}")

    def reference(self, spec: EngineSpec, engine_length: Callable[[], int] = lambda: MAX_LENGTH) -> Reference:
        return Reference(
            self._references, self._scores, self._scratch, spec.model, spec.dtype, spec.setup.reference, engine_length
        )

    def facts(self, spec: EngineSpec, of_setup: SetupArguments) -> EngineFacts:
        if spec.name not in self._facts:
            self.running(spec, of_setup)
        return self._facts[spec.name]

    def running(self, spec: EngineSpec, of_setup: SetupArguments) -> Running:
        if self._running and self._running.spec.name == spec.name:
            return self._running
        if spec.name in self._failed_boots:
            raise Blocked(self._failed_boots[spec.name])
        checkpoint = self.reference(spec).checkpoint
        _require_head_size(spec.backend, checkpoint.head_size)
        arguments = spec.arguments(checkpoint, of_setup(), self.settings.trust_remote_code)
        self.stop()
        self._running = running = self._start(spec, arguments)
        probes = (*spec.backend.probes, *spec.booted_mode.probes)
        sees_layers = "torch-layers" not in spec.backend.limits.lacks
        boot = Boot(pickle.dumps(arguments), checkpoint.task, probes, sees_layers, spec.regional_warmup())
        began = time.monotonic()
        try:
            facts = running.driver.boot(boot)
        except (EngineFailure, SuiteError) as failure:
            self._records.append(boot_record(spec, checkpoint.task, arguments, None))
            message = self._abandon(running, failure)
            if isinstance(failure, SuiteError):
                raise SuiteError(message) from None
            self._failed_boots[spec.name] = f"The engine did not boot.\n{message}"
            raise Blocked(self._failed_boots[spec.name]) from None
        running.boot_seconds = time.monotonic() - began
        self._facts[spec.name] = replace(facts, asked=arguments)
        self._records.append(boot_record(spec, checkpoint.task, arguments, facts))
        return running

    def _start(self, spec: EngineSpec, arguments: Mapping[str, Any]) -> Running:
        backend, mode, stack = spec.backend, spec.booted_mode, self.stack()
        with contextlib.ExitStack() as resources:
            own = Path(tempfile.mkdtemp(dir=self._scratch))
            resources.callback(shutil.rmtree, own, ignore_errors=True)
            vllm_root = self._scratch / spec.cell if spec.setup.keeps_compile_cache else own / "vllm"
            defaults, switches = (
                {name: value.replace("{model}", arguments["model"]) for name, value in declared.items()}
                for declared in (backend.env, mode.env)
            )
            environment = defaults | self.environment | switches | FORCED
            environment["VC_GRAPH_TAG"] = graph_tag(environment, stack.device)
            environment |= compile_caches(stack.build, vllm_root, self._scratch if self.settings.empty_caches else None)
            if spec.setup.keeps_compile_cache or self.settings.empty_caches:
                environment["VC_REUSE_GRAPHS"] = "0"
            with self.progress.during("import", "trying the C++ compiler") as waiting:
                self._host.probe_toolchain(environment["TORCHINDUCTOR_CACHE_DIR"], self.settings.boot_timeout, waiting)
            with self.progress.during("devices", f"waiting for a free {backend.name} device") as waiting:
                ranks = arguments.get("tensor_parallel_size", 1)
                environment |= resources.enter_context(
                    devices.claim(backend, stack.device_count, ranks, environment, waiting)
                )
            launcher = self._host.launcher_for(backend, mode.env)
            timeouts = (self.settings.boot_timeout, self.settings.step_timeout)
            launch = Launch(spec.name, launcher, environment, own / "engine.log", self.progress, *timeouts)
            return Running(spec, spec.driver(launch), resources.pop_all(), ranks)

    @contextlib.contextmanager
    def driving(self, running: Running) -> Iterator[Driver]:
        """An engine that fails in the block is ended, and the failure gains the end of its log."""
        running.used = True
        try:
            yield running.driver
        except (EngineFailure, SuiteError) as failure:
            raise type(failure)(self._abandon(running, failure)) from None

    def _abandon(self, running: Running, failure: Exception) -> str:
        message = f"{failure}\nThe end of its log:\n{log_tail(running.driver.launch.log)}"
        self.stop(gently=False)
        return message

    def is_used(self, spec: EngineSpec) -> bool:
        return bool(self._running and self._running.spec.name == spec.name and self._running.used)

    def stop(self, gently: bool = True) -> None:
        running, self._running = self._running, None
        if running:
            with running.resources, self.progress.during("shutdown", ""):
                running.driver.end(gently and not running.holds_nothing)
                self._records += [running.new_log(), *([running.record()] if running.boot_seconds else [])]

    def forget_model(self) -> None:
        self.remembered.clear()
        self._facts.clear()

    def drain_records(self) -> list[dict[str, Any]]:
        records, self._records = self._records, []
        return [*records, self._running.new_log()] if self._running else records

    def close(self) -> None:
        with contextlib.suppress(SuiteError):
            self.stop(gently=False)
        self._host.idle_reference = self._references.release() or self._host.idle_reference
        self._scores.trim()
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._host.close()


def _require_head_size(backend: Backend, head_size: int | None) -> None:
    sizes = backend.limits.head_sizes
    if head_size and sizes and head_size not in sizes:
        raise Unsupported(f"Backend {backend.name} declares head sizes {sizes}; the model has {head_size}.")
