"""A case, the engine that serves it, and whether it can exist at all."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from vllm_conformance.backends import Backend, Mode
from vllm_conformance.core.cases import CaseId
from vllm_conformance.core.census import LOSSES
from vllm_conformance.models.recipes import Model
from vllm_conformance.planning.discovery import all_requirements
from vllm_conformance.planning.features import PLAIN, Setup
from vllm_conformance.planning.requirements import Requirement, Scope

# vLLM refuses these in float16, on every backend.
NO_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4")
NEED_NO_REFERENCE = ("parity.itself", "mode.", "recompile.first-", "recompile.later-")
# What a recipe's `lacks` calls these capabilities.
LACKED_AS = {"tensor-parallel": "parallel", "ngram-speculation": "speculation", "draft-model": "speculation"}


class EngineId(NamedTuple):
    cell: str
    setup: str

    def __str__(self) -> str:
        return self.cell if self.setup == PLAIN.name else f"{self.cell}+{self.setup}"


@dataclass(frozen=True, eq=False)
class Case:
    backend: Backend
    model: Model
    mode: Mode
    dtype: str
    requirement: Requirement
    # If it shares a boot: one requirement for each set-up that is joined in it.
    sharers: tuple[Requirement, ...] = ()

    @cached_property
    def id(self) -> CaseId:
        return CaseId(self.backend.name, self.model.name, self.mode.name, self.dtype, self.requirement.id)

    @cached_property
    def setup(self) -> Setup:
        if self.sharers:
            return Setup.joining([each.setup for each in self.sharers])
        return PLAIN if self.requirement.setup.borrowed else self.requirement.setup

    @cached_property
    def booted_mode(self) -> Mode:
        baseline = self.backend.baseline
        return self.backend.mode(baseline) if self.requirement.setup.borrowed and baseline else self.mode

    @cached_property
    def engine(self) -> EngineId:
        return EngineId(f"{self.backend.name}/{self.model.name}/{self.booted_mode.name}/{self.dtype}", self.setup.name)

    @property
    def is_lacked(self) -> bool:
        """The declaration rules it out whatever the model, so it boots nothing."""
        return not self.backend.limits.lacks.keys().isdisjoint(self.requirement.needs)

    def command(self, *options: str) -> str:
        """The command that runs this case, with those that share its boot."""
        words = ["vllm-conformance", "run", "--backend", self.backend.name, "--model", self.model.selector]
        words += ["--mode", self.mode.name, "--dtype", self.dtype]
        others = (each for each in self.sharers if each.setup != self.requirement.setup)
        return shlex.join(
            [*words, *(word for each in (self.requirement, *others) for word in ("--check", each.id)), *options]
        )


def served_dtypes(backend: Backend, model: Model, mode: Mode) -> list[str]:
    """The usual one first. Quantised kernels take 16-bit inputs."""
    refused = {"float32": "quantized" in model.kinds, "float16": model.recipe and model.recipe.model_type in NO_FLOAT16}
    return [dtype for dtype in mode.dtypes or backend.dtypes if not refused.get(dtype)]


def applies(requirement: Requirement, backend: Backend, model: Model, mode: Mode, profile: str) -> bool:
    """Whether the question makes sense there. Whether it is worth asking is for a profile to say."""
    if ("pooling" in model.kinds) != (requirement.family == "pooling"):
        return False
    if "unreferenced" in model.kinds and not requirement.id.startswith(NEED_NO_REFERENCE):
        return False
    if model.lacks and {requirement.family, *(LACKED_AS.get(need, need) for need in requirement.needs)} & {
        *model.lacks
    }:
        return False
    return requirement.where(Scope(backend, model, mode, profile, requirement.variant))


def every_case(backend: Backend, models: Sequence[Model], usual_only: bool = False) -> Iterator[str]:
    """The ids that selectors can name. `usual_only` leaves out the variants and all but the usual dtype."""
    for model in models:
        for mode in backend.modes if usual_only else backend.all_modes:
            own = [each.id for each in all_requirements().values() if applies(each, backend, model, mode, "release")]
            own += [f"census.{kind}" for kind in LOSSES]
            for dtype in served_dtypes(backend, model, mode)[: 1 if usual_only else None]:
                yield from (f"{backend.name}/{model.name}/{mode.name}/{dtype}/{each}" for each in own)
