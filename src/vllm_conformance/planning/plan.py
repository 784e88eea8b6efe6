"""The one planner. It turns a profile's rows and the selectors into cases, in the order that boots each engine once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, product

from vllm_conformance.backends import Backend, Mode, Variant, known_backends
from vllm_conformance.core.cases import FAMILIES, OPTIONAL, PROFILES, CaseId
from vllm_conformance.core.errors import UsageError
from vllm_conformance.models.catalogue import built_in_models, hub_model, is_built_in
from vllm_conformance.models.recipes import Model
from vllm_conformance.planning.cases import Case, applies, every_case, served_dtypes
from vllm_conformance.planning.discovery import all_requirements
from vllm_conformance.planning.features import PLAIN
from vllm_conformance.planning.profiles import Checks, ProfileRow, profile
from vllm_conformance.planning.registry import backends_own, unlisted
from vllm_conformance.planning.requirements import Requirement
from vllm_conformance.planning.selection import Selection
from vllm_conformance.planning.shares import shard


def plan(selection: Selection) -> list[Case]:
    """The selection's cases on its backends, or on every known backend if it names none."""
    backends = [known_backends()[name] for name in selection.backends or known_backends()]
    cases = [case for backend in backends for case in _Planner(backend, selection).cases()]
    if not selection.shard:
        return cases
    own = shard(cases, *selection.shard, selection.hindsight.durations)
    return [case for case in cases if case in own]


def engines(cases: Iterable[Case]) -> list[str]:
    return list(dict.fromkeys(str(case.engine) for case in cases if not case.is_lacked))


def idle_selectors(selection: Selection) -> list[str]:
    """Warnings for what was asked for and has no case. A backend must not vanish so, or its absence would pass."""
    ids = [case.id for case in plan(replace(selection, shard=None))]
    planned = {part for id in ids for part in (id.backend, id.model, id.mode, id.dtype, id.family, id.requirement)}
    for backend in selection.backends:
        if ids and backend not in planned:
            raise UsageError(f"the other selectors leave backend {backend} no case; run it apart")
    names = (*(model.name for model in selection.models), *selection.modes, *selection.dtypes, *selection.checks)
    idle = [f"Warning: the other selectors leave {name} no case." for name in names if name not in planned]
    backends = (known_backends()[name] for name in dict.fromkeys(id.backend for id in ids))
    narrowing = [
        f"Warning: the engine arguments select only the mode {mode.name}, which is too little to ship on. "
        'If you serve no other, see "Serve only some modes" in docs/extending.md.'
        for backend in backends
        if len(backend.modes) > 1 and not selection.modes and (mode := backend.mode_asked_by(selection.arguments))
    ]
    return idle + narrowing + ([] if selection.models else unlisted(selection.profile))


def whole_profile(backend: str, name: str) -> list[str]:
    """Without the checks that a vendor adds."""
    return [str(case.id) for case in plan(Selection(name, (backend,))) if case.requirement.family in FAMILIES]


def nameable(backend: str, models: Sequence[Model] = (), usual_only: bool = False) -> list[str]:
    """Every case that selectors can name on the backend's own models and these; none on an unknown backend."""
    if not (declared := known_backends().get(backend)):
        return []
    return list(every_case(declared, list(dict.fromkeys([*default_models(declared), *models])), usual_only))


def default_models(backend: Backend) -> list[Model]:
    return [hub_model(hub_id) for hub_id in backend.checkpoints] or list(built_in_models().values())


class _Planner:
    def __init__(self, backend: Backend, selection: Selection) -> None:
        if not selection.modes and (asked := backend.mode_asked_by(selection.arguments)):
            selection = replace(selection, modes=(asked.name,))
        self._backend, self._selection = backend, selection
        self._first, *_ = defaults = default_models(backend)
        takes_others = not (selection.models or backend.checkpoints)
        self._models = [*(selection.models or defaults), *(backends_own(selection.profile) if takes_others else ())]
        self._words = {model.name: self._words_for(model) for model in self._models}
        self._cases: dict[CaseId, Case] = {}

    def cases(self) -> list[Case]:
        selection, every = self._selection, all_requirements().values()
        own = profile(selection.profile)
        named = Checks(selection.checks or ("*",))
        wanted = [each for each in every if each.id not in OPTIONAL and named.has(each)]
        self._add_rows(own.row, [each for each in wanted if each.family in FAMILIES])
        # A check that is named and that the profile lacks is planned as the next larger profile has it.
        for larger, check in product(PROFILES[PROFILES.index(selection.profile) :], selection.checks):
            if not any(Checks((check,)).has(case.requirement) for case in self._cases.values()):
                self._add_rows(profile(larger).row, list(filter(Checks((check,)).has, wanted)), one_model=True)
        self._add_unlisted(
            [each for each in every if each.id in selection.extras or (named.has(each) and each.family not in FAMILIES)]
        )
        cases = list(self._cases.values())
        if selection.endpoint:  # One server takes them all, and it is cold only once.
            return sorted(cases, key=lambda case: (not case.setup.cold, case.requirement.stage))
        return self._in_order(self._sharing(cases, own.row, own.shared))

    def _words_for(self, model: Model) -> set[str]:
        is_own, named = not is_built_in(model), model in self._selection.models
        if model.name in self._selection.surveyed or (not named and model.recipe and model.recipe.architecture):
            return {"surveyed", f"surveyed-{model.name}"}
        holds = {
            "first": model == self._first,
            "unchosen": model == self._first and not named,
            "chosen": (named and not model.moves_settings) or (is_own and self._selection.profile != "smoke"),
            "own": is_own,
            "recipes": not (is_own or model.moves_settings),
            "settings": model.moves_settings,
            "chosen-settings": model.moves_settings and named,
            "of-variant": any(model.name in variant.models for variant in self._backend.variants),
            "any": not self._selection.models,
        }
        return {*filter(holds.__getitem__, holds), *(() if is_own else (model.name, *model.kinds))}

    def _add_rows(self, rows: Sequence[ProfileRow], wanted: Sequence[Requirement], one_model: bool = False) -> None:
        selection = self._selection
        for row in rows:
            requirements = list(filter(row.has, wanted))
            # What is named together is planned together, in the modes that the profile gives the check.
            is_named = bool(selection.models and selection.checks)
            if "any" in row.models:
                for models in ([model] for model in self._models) if is_named else [self._among(row)]:
                    self._add_once(row, models, requirements)
            elif is_named:
                exact = [each for each in requirements if each.id in selection.checks]
                self._add(row, self._models, exact if "unchosen" in row.models else requirements)
            else:
                models = self._among(row)
                self._add(row, [self._first] if one_model and self._first in models else models, requirements)

    def _among(self, row: ProfileRow) -> list[Model]:
        return row.models_among(self._models, self._words)

    def _add_once(self, row: ProfileRow, models: Sequence[Model], requirements: Sequence[Requirement]) -> None:
        """Each requirement that these models lack so far gets the first cell in which it applies."""
        names = {model.name for model in models}
        present = {case.requirement.id for case in self._cases.values() if case.model.name in names}
        for requirement in (each for each in requirements if each.id not in present):
            self._keep(islice(self._possible(row, models, [requirement]), 1))

    def _add_unlisted(self, added: Sequence[Requirement]) -> None:
        """A vendor's checks, and exploration. One that needs no set-up costs no boot, so each plain engine has it."""
        plain = {case.engine: case for case in self._cases.values() if case.requirement.setup == PLAIN}
        free = (replace(case, requirement=each) for case in plain.values() for each in added if each.setup == PLAIN)
        self._keep(case for case in free if self._suits(case.requirement, case.model, case.mode))
        self._add(ProfileRow((), modes=("baseline", "default")), self._selection.models or [self._first], added)
        self._add_once(ProfileRow((), modes=("all", "variants")), self._models, added)

    def _add(self, row: ProfileRow, models: Sequence[Model], requirements: Sequence[Requirement]) -> None:
        self._keep(self._possible(row, models, requirements))

    def _keep(self, cases: Iterable[Case]) -> None:
        self._cases |= {case.id: case for case in cases}

    def _possible(
        self, row: ProfileRow, models: Sequence[Model], requirements: Sequence[Requirement]
    ) -> Iterator[Case]:
        backend, selection, turn = self._backend, self._selection, 0
        named = [mode for mode in backend.all_modes if mode.name in selection.modes]
        for model, requirement in product(models, requirements):
            modes = named if selection.modes else self._modes(row, requirement)
            modes = [mode for mode in modes if not mode.variant or self._takes(mode.variant, model, row)]
            modes = [mode for mode in modes if self._suits(requirement, model, mode)]
            if modes and "by-turns" in row.modes and not selection.modes:
                modes, turn = [modes[turn % len(modes)]], turn + 1
            for mode in modes:
                served = served_dtypes(backend, model, mode)
                chosen = [dtype for dtype in selection.dtypes if dtype in served or selection.endpoint]
                for dtype in chosen if selection.dtypes else served[: None if "all" in row.dtypes else 1]:
                    yield Case(backend, model, mode, dtype, requirement)

    def _modes(self, row: ProfileRow, requirement: Requirement) -> list[Mode]:
        # Such a check is served by the baseline's engine, whichever mode it stands for.
        is_free = requirement.setup.borrowed and "baseline" in row.modes
        return list(self._backend.modes) if is_free else row.modes_of(self._backend)

    def _takes(self, variant: Variant, model: Model, row: ProfileRow) -> bool:
        if self._selection.modes and self._selection.models:
            return True
        if variant.models:
            return model.name in variant.models
        return "of-variant" not in row.models or model == self._first or "chosen" in self._words[model.name]

    def _suits(self, requirement: Requirement, model: Model, mode: Mode) -> bool:
        # The suite wraps the layers in such a mode, and it patches nothing in a server.
        if requirement.setup.served and mode.regional == "suite" and not self._selection.endpoint:
            return False
        return applies(requirement, self._backend, model, mode, self._selection.profile)

    def _sharing(self, cases: list[Case], rows: Sequence[ProfileRow], groups: Sequence[Checks]) -> list[Case]:
        """The runner gives a case that fails on a shared engine one of its own."""
        mates: defaultdict[tuple[str, Checks], list[Case]] = defaultdict(list)
        by_row = {row: self._among(row) for row in rows if row.share}
        for case in (case for case in cases if not case.is_lacked):
            own = (row for row, models in by_row.items() if case.model in models)
            if group := next((each for each in (*own, *groups) if each.has(case.requirement)), None):
                mates[case.id.cell, group].append(case)
        shared: dict[Case, Case] = {}
        for together in mates.values():
            sharers = tuple({case.setup.name: case.requirement for case in reversed(together)}.values())
            shared |= {case: replace(case, sharers=sharers) for case in together if len(sharers) > 1}
        return [shared.get(case, case) for case in cases]

    def _in_order(self, cases: list[Case]) -> list[Case]:
        """The baseline comes first, as the other modes are compared to it."""
        backend = self._backend
        modes = sorted((mode.name for mode in backend.all_modes), key=lambda name: name != backend.baseline)
        lists = ([model.name for model in self._models], backend.dtypes, modes, list(all_requirements()))
        model_at, dtype_at, mode_at, check_at = ({name: at for at, name in enumerate(each)} for each in lists)

        def place(case: Case) -> tuple[object, ...]:
            cell = (model_at[case.model.name], dtype_at[case.dtype], mode_at[case.booted_mode.name])
            own = case.requirement
            return *cell, case.setup != PLAIN, case.setup.name, not own.setup.cold, own.stage, check_at[own.id]

        return sorted(cases, key=place)
