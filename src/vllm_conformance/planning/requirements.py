"""The `requirement` decorator."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from vllm_conformance.backends.declaration import CAPABILITIES, Backend, Capability, Mode
from vllm_conformance.core.spelling import require_known
from vllm_conformance.models.kinds import Kind
from vllm_conformance.models.recipes import Model
from vllm_conformance.planning.features import PLAIN, Feature, Setup

Check = TypeVar("Check", bound=Callable[..., None])
# What a check boots with: a set-up, a feature, or several features together.
Booted = Setup | Feature | Sequence[Feature]
# The name, in a file of checks, of the list of all that the file has declared.
DECLARED = "_declared_checks"


class Stage(IntEnum):
    """When a check runs among those of its engine. The order saves boots; it never changes a verdict."""

    UNTOUCHED_ENGINE = 0
    ANY = 1
    NEEDS_BASELINE = 2
    MAY_END_ENGINE = 3
    ENDS_ENGINE = 4


@dataclass(frozen=True)
class Scope:
    backend: Backend
    model: Model
    mode: Mode
    profile: str
    # Of the requirement in question.
    variant: str = ""

    @property
    def in_default_mode(self) -> bool:
        return self.mode.name == self.backend.default_mode

    @property
    def in_plainest_mode(self) -> bool:
        return self.mode.name == (self.backend.baseline or self.backend.default_mode)


def for_models_that_are(kind: Kind) -> Callable[[Scope], bool]:
    """A value for `where`."""
    return lambda scope: kind in scope.model.kinds


@dataclass(frozen=True)
class Requirement:
    id: str
    text: str
    variant: str
    setup: Setup
    stage: Stage
    needs: tuple[Capability, ...]
    where: Callable[[Scope], bool]
    # It needs an engine's steps or probes, which a server does not show.
    inside: bool = False

    @cached_property
    def family(self) -> str:
        return self.id.partition(".")[0]


def requirement(
    name: str,
    *,
    variants: Sequence[str] = (),
    setup: Booted | Mapping[str, Booted] = PLAIN,
    stage: Stage = Stage.ANY,
    needs: Sequence[Capability] = (),
    where: Callable[[Scope], bool] = lambda scope: True,
    inside: bool = False,
) -> Callable[[Check], Check]:
    """Declare a check. Its file names its family, and its docstring is its specification.

    Each of `variants` is a requirement of its own, NAME-VARIANT, which the check gets as `variant`.
    `setup` may give each variant its own. `where` says where the check makes sense, and a profile where it is run.
    """
    require_known("capability", needs, CAPABILITIES)

    def declare(check: Check) -> Check:
        function = inspect.unwrap(check)
        family = family_of(Path(function.__code__.co_filename))
        function.__globals__.setdefault(DECLARED, []).append(check)
        text = inspect.cleandoc(check.__doc__ or "")
        declared = []
        for variant in variants or [""]:
            own = _as_setup(setup[variant] if isinstance(setup, Mapping) else setup)
            id = f"{family}.{name}-{variant}".removesuffix("-")
            declared.append(Requirement(id, text, variant, own, stage, (*needs, *own.all_needs), where, inside))
        check.requirements = declared  # type: ignore[attr-defined]
        return check

    return declare


def _as_setup(booted: Booted) -> Setup:
    if isinstance(booted, Setup):
        return booted
    return Setup.of([booted] if isinstance(booted, Feature) else booted)


def family_of(file: Path) -> str:
    return file.stem.removeprefix("test_")


def declared_by(check: object) -> Sequence[Requirement]:
    declared = getattr(check, "requirements", None) if inspect.isfunction(check) else None
    return declared or ()
