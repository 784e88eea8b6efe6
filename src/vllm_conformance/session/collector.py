"""Gives each check its cases, and puts them in the plan's order."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from functools import cached_property

import pytest

from vllm_conformance.planning.cases import Case
from vllm_conformance.planning.plan import plan
from vllm_conformance.planning.requirements import declared_by
from vllm_conformance.planning.shares import widest_first
from vllm_conformance.session.context import Context, case_of


class Collector:
    def __init__(self, context: Context) -> None:
        self._context = context

    @cached_property
    def _plan(self) -> list[Case]:
        selection = self._context.selection
        if not selection.backends and not self._context.config.option.collectonly:
            active = self._context.pool.active_backend()
            # With no platform at all, every machine's own backend reports why.
            selection = replace(selection, backends=(active.name if active else "cpu",))
        return plan(selection)

    @cached_property
    def _by_requirement(self) -> dict[str, list[Case]]:
        cases = defaultdict(list)
        for case in self._plan:
            cases[case.requirement.id].append(case)
        return cases

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if declared := declared_by(metafunc.function):
            cases = [case for requirement in declared for case in self._by_requirement[requirement.id]]
            metafunc.parametrize("case", [_parameter(case) for case in cases], indirect=True)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        # pytest keeps a placeholder for a check that has no case.
        others = [item for item in items if not declared_by(getattr(item, "function", None))]
        ours = {case: item for item in items if (case := case_of(item))}
        finished = self._context.finished
        cases = [case for case in self._plan if case in ours and str(case.id) not in finished]
        items[:] = others + [ours[case] for case in self._in_order(cases)]

    def _in_order(self, cases: list[Case]) -> list[Case]:
        selection = self._context.selection
        if not selection.time_budget or selection.endpoint:  # An endpoint's order is fixed, as it is cold only once.
            return cases
        hindsight = selection.hindsight
        return [case for own in widest_first(cases, hindsight.failed, hindsight.durations) for case in own]


def _parameter(case: Case) -> object:
    marks = [getattr(pytest.mark, name) for name in (case.backend.name, case.requirement.family)]
    return pytest.param(case, id=str(case.id), marks=marks)
