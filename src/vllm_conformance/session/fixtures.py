"""What a check can ask for by argument name. None of them boots anything until it is used."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import pytest

from vllm_conformance.handles.engine import Engine
from vllm_conformance.handles.handle import Handle
from vllm_conformance.handles.server import Server
from vllm_conformance.oracle.reference import Reference
from vllm_conformance.planning.cases import Case
from vllm_conformance.planning.discovery import all_requirements
from vllm_conformance.results.known.triggers import Triggers
from vllm_conformance.session.context import CONTEXT, Context
from vllm_conformance.workloads.builder import Workloads
from vllm_conformance.workloads.pictures import Pictures
from vllm_conformance.workloads.texts import Texts


class Supplies:
    """For one try at a case. Each property is a fixture."""

    def __init__(self, context: Context, case: Case) -> None:
        self._context, self._case = context, case
        self.handle = Handle(context.pool, context.spec_of(case))

    @cached_property
    def engine(self) -> Engine:
        return Engine(self.handle)

    @cached_property
    def reference(self) -> Reference:
        return self.handle.reference

    @cached_property
    def server(self) -> Server:
        return self.handle.server

    @cached_property
    def workloads(self) -> Workloads:
        selection = self._context.selection
        return Workloads(self.handle, selection.seed, self._case.requirement.family, selection.profile)

    @cached_property
    def texts(self) -> Texts:
        return Texts(self.workloads, self.reference)

    @cached_property
    def pictures(self) -> Pictures:
        return Pictures(self.workloads, self.reference)

    @cached_property
    def variant(self) -> str:
        return self._case.requirement.variant

    @cached_property
    def run_options(self) -> dict[str, Any]:
        return self._context.options

    @cached_property
    def known_triggers(self) -> Triggers:
        stack, known = self._context.pool.stack(), self._context.known
        return known.triggers(str(self._case.id), all_requirements(), stack.build.get("vllm", ""), stack.device)


SUPPLIED = [name for name, value in vars(Supplies).items() if isinstance(value, cached_property)]


@pytest.fixture
def case(request: pytest.FixtureRequest) -> Any:
    return request.param


@pytest.fixture
def supplies(case: Case, pytestconfig: pytest.Config) -> Supplies:
    return Supplies(pytestconfig.stash[CONTEXT], case)


def _fixture(name: str) -> Callable[[Supplies], Any]:
    return pytest.fixture(lambda supplies: getattr(supplies, name), name=name)


globals().update({name: _fixture(name) for name in SUPPLIED})
