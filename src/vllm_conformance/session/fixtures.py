"""What a check can ask for by argument name. None of them boots anything until it is used."""

from __future__ import annotations

from typing import Any

import pytest

from vllm_conformance.lab.handle import Engine
from vllm_conformance.lab.server import Server
from vllm_conformance.oracle.reference import Reference
from vllm_conformance.planning.discovery import all_requirements
from vllm_conformance.planning.plan import Case
from vllm_conformance.results.known.triggers import Triggers
from vllm_conformance.session.context import CONTEXT
from vllm_conformance.session.samples import FULL, SampleSize
from vllm_conformance.workloads.builder import Workloads
from vllm_conformance.workloads.pictures import Pictures
from vllm_conformance.workloads.texts import Texts


@pytest.fixture
def case(request: pytest.FixtureRequest) -> Any:
    return request.param


@pytest.fixture
def variant(case: Case) -> str:
    return case.requirement.variant


@pytest.fixture
def run_options(pytestconfig: pytest.Config) -> dict[str, Any]:
    return pytestconfig.stash[CONTEXT].options


@pytest.fixture
def engine(case: Case, pytestconfig: pytest.Config) -> Engine:
    context = pytestconfig.stash[CONTEXT]
    return Engine(context.lab, context.spec_of(case))


@pytest.fixture
def reference(engine: Engine) -> Reference:
    return engine.reference


@pytest.fixture
def server(engine: Engine) -> Server:
    return engine.server


@pytest.fixture
def texts(workloads: Workloads, reference: Reference) -> Texts:
    return Texts(workloads, reference)


@pytest.fixture
def workloads(case: Case, engine: Engine, pytestconfig: pytest.Config) -> Workloads:
    selection = pytestconfig.stash[CONTEXT].selection
    return Workloads(engine, selection.seed, case.requirement.family, selection.profile)


@pytest.fixture
def sample(engine: Engine, workloads: Workloads) -> SampleSize:
    """The runner puts the size in its place, with the workloads from their first draw."""
    return FULL


@pytest.fixture
def pictures(workloads: Workloads, reference: Reference) -> Pictures:
    return Pictures(workloads, reference)


@pytest.fixture
def known_triggers(case: Case, pytestconfig: pytest.Config) -> Triggers:
    context = pytestconfig.stash[CONTEXT]
    stack = context.lab.stack()
    return context.known.triggers(str(case.id), all_requirements(), stack.build.get("vllm", ""), stack.device)
