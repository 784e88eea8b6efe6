"""What the parts of a run share: its options, its selection, its known failures and its pool."""

from __future__ import annotations

import importlib.util
import math
import platform
import socket
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest
from _pytest.mark.expression import Expression

from vllm_conformance.backends import Backend, known_backends
from vllm_conformance.core.cases import CaseId
from vllm_conformance.core.cpu import cpu_flags
from vllm_conformance.core.digests import suite_digest
from vllm_conformance.core.errors import UsageError
from vllm_conformance.core.facts import GivenArguments
from vllm_conformance.core.options import RUN_OPTIONS, SELECTORS
from vllm_conformance.core.paths import FIXTURES
from vllm_conformance.core.secrets import remember_secrets
from vllm_conformance.core.tables import without
from vllm_conformance.engine.devices import MOST_SHARERS
from vllm_conformance.engine.environment import reportable, switches_in
from vllm_conformance.models.catalogue import is_built_in
from vllm_conformance.models.content import content_of
from vllm_conformance.planning.cases import Case
from vllm_conformance.planning.deployments import connector_in
from vllm_conformance.planning.discovery import families
from vllm_conformance.planning.engine_arguments import name_of
from vllm_conformance.planning.plan import plan
from vllm_conformance.planning.selection import select
from vllm_conformance.pool.endpoint import EndpointPool
from vllm_conformance.pool.pool import EnginePool, Settings
from vllm_conformance.results.hindsight import with_hindsight
from vllm_conformance.results.known import load_known_failures
from vllm_conformance.results.records import Record
from vllm_conformance.session.notices import Notices
from vllm_conformance.specs.given import set_aside
from vllm_conformance.specs.spec import EngineSpec
from vllm_conformance.workloads.schedules import read_schedule

CONTEXT = pytest.StashKey["Context"]()


class Context:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        config.stash[CONTEXT] = self
        self.notices = Notices(config)
        self.options = {name: config.getoption(f"--vc-{name}") for name in SELECTORS | RUN_OPTIONS}
        self.worker_input: dict[str, Any] = getattr(config, "workerinput", {})
        # The cases that the report being resumed has already.
        self.finished: set[str] = set(self.worker_input.get("vc_finished", ()))
        for name in (*known_backends(), *families()):
            config.addinivalue_line("markers", f"{name}: vllm-conformance cases of this backend or family")
        selected = select(self.options, _marked_backends(config.option.markexpr))
        self.selection = with_hindsight(selected, self.options["baseline"])
        seconds = self.worker_input.get("vc_seconds_left", 60 * (selected.time_budget or math.inf))
        self.deadline: float = time.monotonic() + seconds
        for name in ("boot-timeout", "step-timeout"):
            if not self.options[name] > 0:
                raise UsageError(f"{name} must be more than 0 seconds")
        if self.options["jobs-per-device"] not in (None, *range(1, MOST_SHARERS + 1)):
            raise UsageError(f"jobs-per-device must be from 1 to {MOST_SHARERS}")
        if self.options["explore"] < 0:
            raise UsageError("explore must be 0 or more")
        if self.options["explore"] and not importlib.util.find_spec("hypothesis"):
            raise UsageError("exploring needs Hypothesis: pip install hypothesis")
        if self.options["replay"]:
            read_schedule(self.options["replay"])
        own = [Path(file) for file in self.options["known-failures"]]
        shipped = [] if self.options["no-shipped-failures"] else sorted((FIXTURES / "known-failures").glob("*.toml"))
        if connector_in(self.selection.arguments) not in ("", "ExampleConnector"):
            shipped = [file for file in shipped if file.stem != "example-connector"]
        self._all_known = load_known_failures(own, shipped)
        self.known = self._all_known.on_cpu(cpu_flags())
        self.set_aside = set_aside(self.selection.arguments)

    @cached_property
    def given(self) -> GivenArguments:
        """Raises UsageError for an argument that vLLM would refuse, and for an endpoint that cannot be judged."""
        entries = self.selection.argument_entries
        given = self.pool.sort_arguments([entry for entry in entries if name_of(entry[0]) not in self.set_aside])
        # vLLM also takes the start of a name for the whole.
        remember_secrets(both := given.engine | given.server)
        self.set_aside |= set_aside(both)
        return GivenArguments(without(given.engine, self.set_aside), without(given.server, self.set_aside))

    def environment_record(self, backend: Backend | None) -> Record:
        pool, selection = self.pool, self.selection
        stack = pool.stack()
        # What a mode overrides stands in each boot's record, with the value that the engine got.
        overridden = {variable for mode in (backend.modes if backend else ()) for variable in mode.env}
        variables = {name: value for name, value in reportable(pool.environment).items() if name not in overridden}
        variables = {} if selection.endpoint else variables
        # The digest of the suite's code covers the built-in models.
        own = (model for model in selection.models if not is_built_in(model))
        return {
            "type": "environment",
            "backend": backend.name if backend else None,
            "build": stack.build,
            "platform": next(iter(stack.platform_classes), ""),
            "device": stack.device,
            "plugin_packages": list(stack.plugin_packages),
            "cpu_flags": sorted(cpu_flags()),
            "python": platform.python_version(),
            "host": socket.gethostname(),
            "variables": variables,
            "identity": {
                "suite_code": suite_digest(),
                "models": {model.name: content_of(model) for model in own},
                "arguments": selection.record().get("arguments", {}),
                "switches": switches_in(variables),
                "libraries": stack.libraries,
                "known_failures": self._all_known.digest,
            },
            **({"rehearsal": stack.rehearsal} if stack.rehearsal else {}),
        }

    def spec_of(self, case: Case) -> EngineSpec:
        cell = (case.backend, case.model, case.booted_mode, case.dtype)
        return EngineSpec(*cell, case.setup, self.given, self.selection.profile)

    def planned(self, ids: Sequence[CaseId]) -> list[Case]:
        """For xdist's controller, which knows the cases by their ids."""
        backends = tuple(dict.fromkeys(each.backend for each in ids))
        cases = {case.id: case for case in plan(replace(self.selection, backends=backends))} if ids else {}
        return [cases[each] for each in ids]

    @cached_property
    def pool(self) -> EnginePool:
        settings = Settings(
            seed=self.selection.seed,
            boot_timeout=self.options["boot-timeout"],
            step_timeout=self.options["step-timeout"],
            jobs_per_device=self.options["jobs-per-device"] or 1,
            trust_remote_code=self.options["trust-remote-code"]
            or self.selection.arguments.get("trust_remote_code") is True,
            empty_caches=self.selection.profile == "release",
            workers=self.worker_input.get("workercount", 1),
        )
        selection = self.selection
        if selection.endpoint:
            backend = known_backends()[selection.backends[0]]
            cell = EngineSpec(backend, selection.models[0], backend.mode(selection.modes[0]), selection.dtypes[0])
            pool: EnginePool = EndpointPool(settings, self.notices.say, selection.endpoint, cell)
        else:
            pool = EnginePool(settings, self.notices.say)
        pool.progress.deadline = self.deadline
        pool.stream_logs_to(self.notices.log)
        self.config.add_cleanup(pool.close)
        return pool


def case_of(item: pytest.Item | None) -> Case | None:
    case = getattr(getattr(item, "callspec", None), "params", {}).get("case")
    return case if isinstance(case, Case) else None


def _marked_backends(text: str) -> list[str]:
    """The backends that `-m` asks for, as opposed to those that it merely does not exclude."""
    if not text:
        return []
    try:
        expression = Expression.compile(text)
    except Exception as error:
        raise UsageError(f"-m {text!r} is not a marker expression: {error}") from error

    def selects(*markers: str) -> bool:
        return expression.evaluate(lambda name, /, **_: name in markers)

    named = [
        backend
        for backend in known_backends()
        if any(selects(backend, family) and not selects(family) for family in families())
    ]
    if not named and not any(map(selects, families())):
        raise UsageError(
            f"-m {text!r} selects no case; backends: {', '.join(known_backends())}; families: {', '.join(families())}"
        )
    return named
