"""Calls a check. Features that share a boot are taken apart only after a failure."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pytest

from vllm_conformance.core import evidence
from vllm_conformance.core.errors import (
    Blocked,
    EngineFailure,
    Ignored,
    Nonconformance,
    Outcome,
    Unproved,
    looking_into,
)
from vllm_conformance.core.facts import REFUSABLE
from vllm_conformance.core.unsupported import not_from_outside
from vllm_conformance.planning.cases import Case, EngineId
from vllm_conformance.session.context import Context
from vllm_conformance.session.fixtures import SUPPLIED, Supplies
from vllm_conformance.specs.limits import require_capable, require_equipped


class Attempts:
    def __init__(self, context: Context) -> None:
        self._context = context
        # For each shared engine, the set-ups that have left it for one of their own.
        self._apart: set[tuple[EngineId, str]] = set()

    def as_run(self, case: Case) -> Case:
        return replace(case, sharers=()) if (case.engine, case.requirement.setup.name) in self._apart else case

    def call(self, item: pytest.Function, case: Case, is_known: Callable[[Outcome], bool]) -> None:
        now = self.as_run(case)
        try:
            self._attempt(item, now)
        except Outcome as shared:
            is_failure = isinstance(shared, Nonconformance | EngineFailure) and not isinstance(shared, Blocked)
            # A ruling on a request, or a known failure, would be the same on any engine.
            if not now.sharers or (is_known(shared) if is_failure else self._has_booted(now, shared)):
                raise
            self._apart.add(left := (case.engine, case.requirement.setup.name))
            evidence.restart()
            with looking_into(shared):
                self._attempt(item, self.as_run(case))
            if is_failure and not isinstance(shared, Ignored):
                self._apart.remove(left)
                raise shared.amended(
                    "It passes on an engine of its own, so it needs these features together."
                ) from None
            evidence.note(f"on an engine of its own, as the shared one ended so: {shared.record.clause}")

    def _has_booted(self, case: Case, ended: Outcome) -> bool:
        return ended.status == "unsupported" and self._context.pool.has_booted(self._context.spec_of(case))

    def _attempt(self, item: pytest.Function, case: Case) -> None:
        context = self._context
        if case.requirement.inside and context.selection.endpoint:
            raise not_from_outside()
        context.pool.require_present(context.spec_of(case))
        given: dict[str, Any] = item.funcargs
        supplies = given["supplies"] if case is given["case"] and "supplies" in given else Supplies(context, case)
        self._require_capabilities(case, supplies)
        names = inspect.signature(item.obj).parameters
        try:
            item.obj(**{name: getattr(supplies, name) if name in SUPPLIED else given[name] for name in names})
        except Unproved:
            # The workload is not to blame for missing what the engine left out.
            case.requirement.setup.require_shown_in(supplies.handle.runs)
            raise
        case.requirement.setup.require_shown_in(supplies.handle.runs)
        evidence.require_some()

    def _require_capabilities(self, case: Case, supplies: Supplies) -> None:
        handle, needs, stack = supplies.handle, case.requirement.needs, self._context.pool.stack()
        require_capable(handle.spec, needs, lambda: handle.checkpoint.traits)
        require_equipped(handle.spec, stack)
        for capability in sorted(set(REFUSABLE).intersection(needs)):
            if words := handle.facts.refused.get(capability):
                raise Nonconformance(
                    f"The platform refuses {capability}: {words}",
                    f"Backend {case.backend.name} declares no such limit.",
                )
        if stack.count_error and case.setup.devices > 1:
            evidence.note(f"several ranks were tried, as the platform cannot count its devices: {stack.count_error}")
