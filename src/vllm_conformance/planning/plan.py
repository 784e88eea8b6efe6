"""Turns a selection into cases, in the order that boots the fewest engines."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from vllm_conformance.backends import Backend, Mode, known_backends
from vllm_conformance.core.cases import CORE_FAMILIES, FEATURE_FAMILIES, FOCUSED_FAMILIES, OPTIONAL, CaseId
from vllm_conformance.core.errors import UsageError
from vllm_conformance.models.catalogue import built_in_models, hub_model, is_built_in
from vllm_conformance.models.recipes import Model
from vllm_conformance.planning.discovery import all_requirements
from vllm_conformance.planning.features import PLAIN
from vllm_conformance.planning.requirements import Requirement, Scope
from vllm_conformance.planning.selection import Selection
from vllm_conformance.planning.shares import shard

# vLLM refuses these in float16, on every backend.
NO_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4")
# What a recipe's `lacks` calls these capabilities.
LACKED_AS = {"tensor-parallel": "parallel", "ngram-speculation": "speculation", "draft-model": "speculation"}
# The families that a variant of a backend can break, with another attention kernel for one.
VARIANT_FAMILIES = ("parity", "batch", "recompile", "mode", "scheduling", "context")
# It judges every model that is installed, so it is no part of a run on some models.
WHOLE_INSTALL = "dispatch.installed-source"
# What a built-in model of each kind gets beside its own family. The rest would repeat what `llama` shows.
FAMILIES_OF_KIND = {"quantized": ("batch", "recompile", "mode"), "vision": ("dispatch", "recompile", "mode")}
# Outside `release`, these stand for the other quantised models in those families.
ONE_OF_EACH_KERNEL = ("w8a8-dynamic", "w4a16", "fp8-block", "w4a16-moe")
OF_MOVED_SETTINGS = ("parity.prompt", "parity.decode")


@dataclass(frozen=True, eq=False)
class Case:
    backend: Backend
    model: Model
    mode: Mode
    dtype: str
    requirement: Requirement

    @cached_property
    def id(self) -> CaseId:
        return CaseId(self.backend.name, self.model.name, self.mode.name, self.dtype, self.requirement.id)

    def command(self, selection: Selection, *more: str) -> str:
        """The command that runs this case alone."""
        words = ["vllm-conformance", "run", "--backend", self.backend.name, "--model", self.model.selector]
        words += ["--mode", self.mode.name, "--dtype", self.dtype, "--check", self.requirement.id]
        if selection.profile == "release":
            words += ["--profile", "release"]
        if selection.seed:
            words += ["--seed", str(selection.seed)]
        if selection.endpoint:
            words += ["--endpoint", selection.endpoint]
        return shlex.join([*words, *selection.argument_options, *more])


def plan(selection: Selection) -> list[Case]:
    """The selection's cases on its backends, or on every known backend if it names none."""
    backends = [known_backends()[name] for name in selection.backends or known_backends()]
    cases = [case for backend in backends for case in _cases(backend, selection)]
    if not selection.shard:
        return cases
    own = shard([case.id for case in cases], *selection.shard, selection.hindsight.durations)
    return [case for case in cases if case.id in own]


def idle_selectors(selection: Selection) -> list[str]:
    """Warnings for what was asked for and has no case. A backend must not vanish so, or its absence would pass."""
    ids = [case.id for case in plan(replace(selection, shard=None))]
    planned = {part for id in ids for part in (id.backend, id.model, id.mode, id.dtype, id.family, id.requirement)}
    for backend in selection.backends:
        if ids and backend not in planned:
            raise UsageError(f"the other selectors leave backend {backend} no case; run it apart")
    names = (
        *(model.name for model in selection.models),
        *selection.modes,
        *selection.dtypes,
        *selection.checks,
    )
    return [f"Warning: the other selectors leave {name} no case." for name in names if name not in planned]


def whole_profile(backend: str, profile: str, models: Sequence[Model] = ()) -> list[str]:
    if backend not in known_backends():
        raise UsageError(f"unknown backend {backend!r}; valid: {', '.join(known_backends())}")
    return [str(case.id) for case in plan(Selection(profile, (backend,), tuple(models)))]


def named_only(backend: str, models: Sequence[Model]) -> list[str]:
    """The cases that no profile has, and that naming their mode or their model plans."""
    modes = tuple(mode.name for mode in known_backends()[backend].all_modes)
    checks = tuple(id for id, requirement in all_requirements().items() if requirement.cells)
    selections = (Selection("release", (backend,), each, modes, checks=checks) for each in {(), tuple(models)})
    return [str(case.id) for selection in selections for case in plan(selection)]


def default_models(backend: Backend) -> list[Model]:
    return [hub_model(hub_id) for hub_id in backend.checkpoints] or list(built_in_models().values())


def _cases(backend: Backend, selection: Selection) -> Iterator[Case]:
    models = selection.models or default_models(backend)[: 1 if selection.profile == "smoke" else None]
    modes = sorted(backend.all_modes, key=lambda mode: mode.name != backend.baseline)
    if not selection.modes and (asked := backend.mode_asked_by(selection.arguments)):
        selection = replace(selection, modes=(asked.name,))
    requirements = _requirements(selection)
    first_model = default_models(backend)[0]
    for model in models:
        for dtype in (dtype for dtype in selection.dtypes or backend.dtypes if _takes(model, dtype)):
            for mode in (mode for mode in modes if _runs_in(selection, backend, mode, dtype)):
                scope = Scope(backend, model, mode, selection.profile)
                for requirement in _suited(selection, scope, requirements):
                    if requirement.cells and not selection.dtypes and dtype != (mode.dtypes or backend.dtypes)[0]:
                        continue  # Each costs a boot of several ranks or features.
                    own = replace(scope, variant=requirement.variant) if requirement.cells else scope
                    if _selected(selection, own, requirement, model == first_model) and requirement.where(own):
                        yield Case(backend, model, mode, dtype, requirement)


def _takes(model: Model, dtype: str) -> bool:
    if dtype == "float32":  # Quantised kernels take 16-bit inputs.
        return "quantized" not in model.kinds
    return dtype != "float16" or not (model.recipe and model.recipe.model_type in NO_FLOAT16)


def _runs_in(selection: Selection, backend: Backend, mode: Mode, dtype: str) -> bool:
    if selection.endpoint and selection.dtypes:
        return True
    served = mode.dtypes or backend.dtypes
    return dtype in served[: None if selection.dtypes or selection.profile == "release" else 1]


def _requirements(selection: Selection) -> list[Requirement]:
    def wanted(requirement: Requirement) -> bool:
        if requirement.id in OPTIONAL:
            return requirement.id in selection.extras
        if requirement.id == WHOLE_INSTALL and selection.models:
            return requirement.id in selection.checks
        if selection.checks:
            return not {requirement.id, requirement.family}.isdisjoint(selection.checks)
        return selection.profile != "smoke" or requirement.smoke or not _tests_a_feature(requirement)

    chosen = filter(wanted, all_requirements().values())
    if selection.endpoint:  # One server takes them all, and it is cold only once.
        return sorted(chosen, key=lambda each: (not each.setup.cold, each.stage))
    return sorted(chosen, key=lambda each: (each.setup != PLAIN, each.setup.name, each.stage))


def _suited(selection: Selection, scope: Scope, requirements: list[Requirement]) -> list[Requirement]:
    """A built-in model that is there for one thing costs a boot only where that thing can differ."""
    model = scope.model
    if "pooling" in model.kinds:
        return [each for each in requirements if each.family == "pooling"]
    named, built_in = model in selection.models, is_built_in(model)
    if not (built_in and (model.kinds or model.moves_settings or model.focused)) or (named and selection.checks):
        return requirements
    if model.moves_settings:
        wanted = model.name.endswith(".moved") or selection.profile == "release" or named
        in_mode = selection.modes or scope.in_plainest_mode
        return [each for each in requirements if each.id in OF_MOVED_SETTINGS] if wanted and in_mode else []
    if model.focused:
        return [each for each in requirements if each.cells and each.family in model.meant_for]
    in_mode = selection.profile == "release" or (
        (selection.modes or scope.in_default_mode)
        and (named or "vision" in model.kinds or model.name in ONE_OF_EACH_KERNEL)
    )
    shared = {family for kind in model.kinds for family in FAMILIES_OF_KIND[kind] if in_mode or family == "dispatch"}
    return [each for each in requirements if each.family in (*model.meant_for, *shared)]


def _tests_a_feature(requirement: Requirement) -> bool:
    """Such a requirement runs on fewer models. An added family's does if it costs a boot."""
    family = requirement.family
    return family in (*FEATURE_FAMILIES, *FOCUSED_FAMILIES) or (
        family not in CORE_FAMILIES and requirement.setup != PLAIN
    )


def _selected(selection: Selection, scope: Scope, requirement: Requirement, first_model: bool) -> bool:
    backend, model, mode = scope.backend, scope.model, scope.mode
    feature = _tests_a_feature(requirement) and requirement.id not in OPTIONAL
    if not set(model.lacks).isdisjoint(
        [requirement.family, *(LACKED_AS.get(need, need) for need in requirement.needs)]
    ):
        return False
    if selection.modes and mode.name not in selection.modes:
        return False
    if requirement.setup.served and mode.regional == "suite" and not selection.endpoint:
        return False  # The suite wraps the layers in that mode, and it patches nothing in a server.
    if selection.endpoint:
        return not requirement.cells
    if requirement.cells:
        return _is_meant(selection, model, requirement) and (bool(selection.modes) or requirement.cells(scope))
    if mode.variant and mode.variant.models:
        if model.name not in mode.variant.models and not (selection.modes and selection.models):
            return False
        first_model = True
    if mode.variant and not _covers_variant(selection, requirement, first_model):
        return False
    if requirement.family in FOCUSED_FAMILIES:
        return _focused(selection, scope, requirement, first_model)
    if selection.profile == "release" or mode.variant:
        return True

    core = model.core or first_model or bool(selection.models)
    main_mode = bool(selection.modes) or mode.name in (backend.baseline, backend.default_mode)
    if selection.profile == "smoke" and not main_mode:
        # `dispatch` exists in one mode only, so asking for it asks for that mode.
        return requirement.family == "dispatch" and bool(selection.checks)
    if feature:
        asked_for = first_model or bool(selection.models and selection.checks)
        return asked_for and (main_mode or requirement.setup == PLAIN)
    return core or not (requirement.costly or (mode.name == "stock" and not main_mode))


def _covers_variant(selection: Selection, requirement: Requirement, first_model: bool) -> bool:
    if selection.modes:
        return True
    if selection.profile == "smoke" or requirement.family not in VARIANT_FAMILIES:
        return False
    return selection.profile == "release" or first_model or bool(selection.models)


def _is_meant(selection: Selection, model: Model, requirement: Requirement) -> bool:
    own = not is_built_in(model)
    named = model in selection.models and (selection.checks or selection.profile == "smoke")
    # Several ranks of a real model cost too much to be booted unasked.
    return bool(requirement.family in model.meant_for or (own and not requirement.cells) or named)


def _focused(selection: Selection, scope: Scope, requirement: Requirement, first_model: bool) -> bool:
    backend, model, mode = scope.backend, scope.model, scope.mode
    if not _is_meant(selection, model, requirement):
        return False
    if selection.profile == "release":
        return True
    thorough = first_model or bool(selection.models or model.kinds)
    if selection.modes or mode.base_name == backend.default_mode:
        return thorough or not requirement.costly
    # A server's boot takes a minute or more, so it is tested in the mode that is shipped.
    return thorough and mode.name == backend.baseline and not requirement.setup.served
