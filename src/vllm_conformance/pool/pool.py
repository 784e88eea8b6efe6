"""Runs one engine at a time for a pytest process, and remembers which ones do not boot."""

from __future__ import annotations

import contextlib
import pickle
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from vllm_conformance.backends import Backend, backend_for
from vllm_conformance.core.census import Census
from vllm_conformance.core.errors import Blocked, EngineFailure, Outcome, OutOfTime, SuiteError, UsageError
from vllm_conformance.core.facts import EngineFacts, GivenArguments, Stack, devices_for
from vllm_conformance.core.paths import cache_root
from vllm_conformance.engine import devices
from vllm_conformance.engine.build_caches import CompileCaches
from vllm_conformance.engine.driver import Driver, Launch
from vllm_conformance.engine.environment import FORCED, base_environment, filled_in, graph_tag, reportable
from vllm_conformance.engine.http.driver import ServerDriver
from vllm_conformance.engine.protocol import Boot, SortArguments, TakeCensus
from vllm_conformance.engine.stepwise import StepwiseDriver
from vllm_conformance.models.recipes import Model
from vllm_conformance.oracle.logprobs_modes import RAW
from vllm_conformance.oracle.reference import Reference
from vllm_conformance.planning.engine_arguments import Entry
from vllm_conformance.planning.features import PLAIN
from vllm_conformance.pool.boot_record import boot_record
from vllm_conformance.pool.history import CaseHistory
from vllm_conformance.pool.host import Host, absence
from vllm_conformance.pool.running import Running
from vllm_conformance.pool.tracing import traced
from vllm_conformance.process.progress import Progress
from vllm_conformance.process.supervision import Launcher, log_tail
from vllm_conformance.reference.client import ReferenceClient
from vllm_conformance.reference.score_cache import ScoreCache
from vllm_conformance.specs.given import rounding_for, unfollowed
from vllm_conformance.specs.limits import require_mode_offered, require_options, require_servable
from vllm_conformance.specs.purposes import NAMES
from vllm_conformance.specs.refusals import refusal_in
from vllm_conformance.specs.sizes import MAX_LENGTH
from vllm_conformance.specs.spec import EngineSpec

ARGUMENT_SERVICE = "vllm_conformance.engine.child.arguments:ArgumentService"
# A server's log ends with its shutdown, long after the cause.
ERROR_LINE = r"\w+(Error|Exception)\b|Fatal Python error"
LOG_SECONDS = 1.0
SetupArguments = Callable[[], Mapping[str, Any]]


@dataclass(frozen=True)
class Settings:
    seed: int = 0
    boot_timeout: float = 1800.0
    step_timeout: float = 300.0
    trust_remote_code: bool = False
    empty_caches: bool = False
    workers: int = 1
    jobs_per_device: int = 1


class EnginePool:
    def __init__(self, settings: Settings, say: Callable[[str], None]) -> None:
        self.settings = settings
        self.progress = Progress(say)
        self.environment = base_environment(settings.workers)
        self._host = Host.open(self.environment)
        self._scratch = Path(tempfile.mkdtemp(dir=self._host.scratch))
        self.references = ReferenceClient(
            lambda: self._host.reference_process(self.environment),
            self.progress,
            settings.seed,
            settings.trust_remote_code,
        )
        self._scores = ScoreCache(None if settings.empty_caches else cache_root() / "scores")
        self._caches = CompileCaches()
        self._running: Running | None = None
        self._records: list[dict[str, Any]] = []
        # What is known of the engines of the model in hand, by engine name.
        self.remembered: dict[tuple[str, Any], Any] = {}
        self._facts: dict[str, EngineFacts] = {}
        self._censuses: dict[str, Census] = {}
        self._failed_boots: dict[str, Outcome] = {}
        self._append_log: Callable[[str, str], None] | None = None
        self._log_sent = 0.0
        self.boots = 0
        self.history: CaseHistory | None = None

    def stack(self) -> Stack:
        with self.progress.during("import", "importing vLLM") as waiting:
            return self._host.stack(self.settings.boot_timeout, waiting)

    def active_backend(self) -> Backend | None:
        return backend_for(self.stack().platform_classes)

    def absence(self, backend: Backend) -> str | None:
        return absence(backend, self.stack())

    def sort_arguments(self, entries: Sequence[Entry]) -> GivenArguments:
        """Raises UsageError for an argument that the installed vLLM would refuse."""
        backend = self.active_backend() if entries else None
        if not backend:  # Then every case says why there is none.
            return GivenArguments()
        log = self._scratch / "arguments.log"
        reader = self._host.reader().fork(ARGUMENT_SERVICE, self.environment, log)
        try:
            with self.progress.during("import", "reading the engine arguments") as waiting:
                return reader.ask(SortArguments(list(entries)), self.settings.boot_timeout, waiting)
        except (EngineFailure, SuiteError) as failure:
            raise UsageError(f"vLLM could not read the engine arguments: {failure}\n{log_tail(log)}") from None
        finally:
            reader.end(gently=False)

    def require_present(self, spec: EngineSpec) -> None:
        if spec.model.recipe and not self._failed_boots:
            self.references.begin(self._model_of(spec))
        if reason := self.absence(spec.backend):
            absent = Blocked(f"Backend {spec.backend.name} is not available.", reason, spec.backend.setup_hint)
            self._failed_boots[spec.name] = absent
            raise absent
        require_mode_offered(spec, self.stack())

    def reference(
        self,
        spec: EngineSpec,
        engine_length: Callable[[], int] = lambda: MAX_LENGTH,
        rounds_inputs: Callable[[], bool] = lambda: False,
    ) -> Reference:
        return Reference(
            self.references,
            self._scores,
            self._scratch,
            self._model_of(spec),
            spec.dtype,
            spec.setup.reference or rounding_for(spec.stated),
            engine_length,
            partial(unfollowed, spec.stated, self._model_of(spec)),
            spec.stated.get("logprobs_mode", RAW),
            rounds_inputs,
        )

    def _model_of(self, spec: EngineSpec) -> Model:
        return spec.served_model

    def facts(self, spec: EngineSpec, of_setup: SetupArguments) -> EngineFacts:
        if spec.name not in self._facts:
            self.running(spec, of_setup)
        return self._facts[spec.name]

    def running(self, spec: EngineSpec, of_setup: SetupArguments) -> Running:
        if self._running and self._running.spec.name == spec.name:
            return self._running
        if spec.name in self._failed_boots:
            raise self._failed_boots[spec.name].with_traceback(None)
        checkpoint = self.reference(spec).checkpoint
        require_servable(spec, checkpoint, self.stack())
        own = of_setup()
        require_options(own, self.stack())
        arguments = spec.arguments(checkpoint, own, self.settings.trust_remote_code, self.stack().device_memory)
        self.retire()
        self.boots += 1
        self._running = running = self._start(spec, arguments, spec.switches(checkpoint))
        probes = (*spec.backend.probes, *spec.booted_mode.probes)
        warmup, forked = spec.regional_warmup(arguments), spec.forked_ranks(arguments)
        boot = Boot(pickle.dumps(arguments), checkpoint.task, probes, spec.sees_layers, warmup, forked)
        began = time.monotonic()
        try:
            facts = running.driver.boot(boot)
        except (EngineFailure, SuiteError) as failure:
            if self._host.doubts(running.driver.launch.launcher):
                self.stop(gently=False)
                self._host.stop_forking()
                return self.running(spec, of_setup)
            self._records.append(boot_record(running, checkpoint, arguments, None))
            ended = self._abandon(running, failure)
            if isinstance(ended, EngineFailure):
                blocked = Blocked("The engine did not boot.", ended.record.clause, *ended.details)
                facts_of_it = {"thrown": ended.thrown, "frame": ended.frame, "place": ended.record.place}
                refusal = refusal_in(ended.thrown, spec, partial(self._boots_in_baseline, spec))
                ended = refusal or blocked.amended(**facts_of_it)
            self._failed_boots[spec.name] = ended
            raise self._failed_boots[spec.name] from None
        self._host.has_booted_from(running.driver.launch.launcher)
        running.boot_seconds = time.monotonic() - began
        self._facts[spec.name] = replace(facts, asked=arguments)
        self._records.append(boot_record(running, checkpoint, arguments, facts))
        return running

    def _boots_in_baseline(self, spec: EngineSpec) -> bool:
        if not (baseline := spec.backend.baseline) or baseline == spec.mode.name:
            return False
        try:
            self.facts(replace(spec, mode=spec.backend.mode(baseline), setup=PLAIN), dict)
        except Outcome:
            return False
        return True

    def _start(self, spec: EngineSpec, arguments: Mapping[str, Any], switches: Mapping[str, str]) -> Running:
        backend, stack = spec.backend, self.stack()
        with contextlib.ExitStack() as resources:
            own = Path(tempfile.mkdtemp(dir=self._scratch))
            resources.callback(shutil.rmtree, own, ignore_errors=True)
            vllm_root = self._scratch / spec.cell if spec.setup.keeps_compile_cache else own / "vllm"
            defaults, switches = (
                filled_in(declared, arguments["model"]) for declared in (spec.declared_variables, switches)
            )
            environment = defaults | self._callers(spec) | switches | FORCED
            environment["VC_GRAPH_TAG"] = graph_tag(environment, stack.device)
            empty_in = own if spec.setup.cold else self._scratch if self.settings.empty_caches else None
            environment |= self._caches.variables(stack.build, vllm_root, empty_in)
            # In `release`, each cell compiles once with torch's own cache key.
            if spec.setup.keeps_compile_cache or (self.settings.empty_caches and spec.setup == PLAIN):
                environment["VC_REUSE_GRAPHS"] = "0"
            with self.progress.during("import", "trying the C++ compiler") as waiting:
                if not spec.setup.served:
                    cache = environment["TORCHINDUCTOR_CACHE_DIR"]
                    self._host.probe_toolchain(cache, self.settings.boot_timeout, waiting)
            with self.progress.during("import", "importing vLLM") as waiting:
                if not spec.setup.served:
                    # A model's name and a port differ for each boot, and no import reads them.
                    read = (
                        spec.declared_variables | self.environment | spec.switches(self.reference(spec).checkpoint)
                    ).items()
                    fixed = {name: value for name, value in read if not re.search("{(model|port)}", value)}
                    launcher = (
                        self._host.bare()
                        if None in spec.variables.values()
                        else self._host.launcher_for(backend, bool(switches), fixed, waiting)
                    )
            with self.progress.during("devices", f"waiting for a free {backend.name} device") as waiting:
                ranks = devices_for(arguments)
                if spec.boots_a_second_engine(ranks):
                    resources.enter_context(devices.turn_to_hold_and_wait(backend, waiting))
                sharers = 1 if spec.needs_whole_device(arguments) else self.settings.jobs_per_device
                environment |= resources.enter_context(
                    devices.claim(backend, stack.devices, ranks, environment, waiting, sharers)
                )
            log = own / "engine.log"
            driver: Driver
            if spec.setup.served:
                launch = self._launch(spec, self._host.bare(), environment, log)
                driver = ServerDriver(launch, stack.server_command, spec.server_arguments)
                if self.history:
                    self.history.server, self.history.exchanges = spec, []
                    driver.listener = self.history.exchanges.append
            else:
                driver = StepwiseDriver(self._launch(spec, launcher, environment, log))
            return Running(
                spec, driver, resources.pop_all(), ranks, reportable(environment, {*defaults, *switches, *NAMES})
            )

    def _callers(self, spec: EngineSpec) -> dict[str, str]:
        return {name: value for name, value in {**self.environment, **spec.variables}.items() if value is not None}

    def _launch(self, spec: EngineSpec, launcher: Launcher, environment: Mapping[str, str], log: Path) -> Launch:
        timeouts = (self.settings.boot_timeout, self.settings.step_timeout)
        return Launch(spec.name, launcher, environment, log, self.progress, *timeouts)

    @contextlib.contextmanager
    def driving(self, running: Running) -> Iterator[Driver]:
        """An engine that fails in the block is ended, and the failure gains the end of its log."""
        running.used = True
        try:
            yield running.driver
        except (EngineFailure, SuiteError) as failure:
            raise self._abandon(running, failure) from None

    def _abandon(self, running: Running, failure: Outcome) -> Outcome:
        log = running.driver.launch.log
        tail = log_tail(log, matching=ERROR_LINE if running.spec.setup.served else "")
        ended = traced(failure, log.read_text(errors="replace")).amended(tail and f"The end of its log:\n{tail}")
        self.stop(gently=False)
        return ended

    @contextlib.contextmanager
    def keeping_engine(self) -> Iterator[None]:
        """The engine in hand stays up while the block boots and uses another."""
        kept, self._running = self._running, None
        try:
            yield
        finally:
            self.stop()
            self._running = kept

    def has_booted(self, spec: EngineSpec) -> bool:
        return spec.name in self._facts

    def is_used(self, spec: EngineSpec) -> bool:
        return bool(self._running and self._running.spec.name == spec.name and self._running.used)

    def census(self, running: Running) -> Census:
        """Taken once for each engine. It serves a request, so it comes late, and no failure of it is a case's."""
        if (name := running.spec.name) not in self._censuses:
            assert isinstance(running.driver, StepwiseDriver)
            try:
                with self.driving(running), self.progress.during("census", ""):
                    census = running.driver.ask(TakeCensus(running.spec.sees_layers))
            except (EngineFailure, SuiteError) as failure:
                census = Census(failure=" ".join(str(failure).splitlines()[:2]))
            self._censuses[name] = census
            self._records.append(running.line("census", **msgspec.to_builtins(census)))
        return self._censuses[name]

    def retire(self) -> None:
        """Stop the engine in hand, after its census."""
        if self._running and isinstance(self._running.driver, StepwiseDriver):
            try:
                self.census(self._running)
            except OutOfTime:
                self.stop(gently=False)
        self.stop()

    def stop(self, gently: bool = True) -> None:
        running, self._running = self._running, None
        if running:
            with running.resources, self.progress.during("shutdown", ""):
                running.driver.end(gently and not running.holds_nothing)
                self._records += [running.new_log(), *([running.record()] if running.boot_seconds else [])]

    def forget_model(self) -> None:
        self.remembered.clear()
        self._facts.clear()
        self._censuses.clear()

    def stream_logs_to(self, append: Callable[[str, str], None]) -> None:
        """While an engine is waited for, what it prints is passed on, so that a killed run leaves that too."""
        self._append_log, self.progress.meanwhile = append, self.send_log

    def send_log(self, to_the_end: bool = False) -> None:
        if self._running and self._append_log and (to_the_end or time.monotonic() - self._log_sent > LOG_SECONDS):
            self._log_sent = time.monotonic()
            earlier = [record for record in self._records if record["type"] == "log"]
            self._records = [record for record in self._records if record["type"] != "log"]
            for log in (*earlier, self._running.new_log(whole_lines=not to_the_end)):
                if log["text"]:
                    self._append_log(log["name"], log["text"])

    def drain_records(self) -> list[dict[str, Any]]:
        records, self._records = self._records, []
        return [*records, self._running.new_log()] if self._running else records

    def close(self) -> None:
        with contextlib.suppress(SuiteError):
            self.stop(gently=False)
        self._host.idle_reference = self.references.release() or self._host.idle_reference
        self._scores.trim()
        self._caches.release()
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._host.close()
