"""The `requirement` decorator, and the list of all requirements."""

from __future__ import annotations

import inspect
import runpy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from vllm_conformance.backends.declaration import Backend, Capability, Mode
from vllm_conformance.core.cases import FAMILIES
from vllm_conformance.core.paths import CHECKS
from vllm_conformance.models.catalogue import Model

if TYPE_CHECKING:
    from vllm_conformance.lab.handle import Engine

Check = TypeVar("Check", bound=Callable[..., None])


@dataclass(frozen=True)
class Setup:
    """Engine options that a check needs. Each set-up costs a boot."""

    name: str
    # Given the cell's plain engine, which boots only if this asks it something.
    engine_args: Callable[[Engine], Mapping[str, Any]] = field(default=lambda plain: {}, compare=False)
    needs: tuple[Capability, ...] = ()
    # Boot the backend's baseline mode, whatever the cell's.
    uncompiled: bool = False
    # Start from the compile cache that the set-up's last boot left.
    keeps_compile_cache: bool = False


PLAIN = Setup("plain")


class Stage(IntEnum):
    """When a check runs among those of its engine. The order saves boots; it never changes a verdict."""

    UNTOUCHED_ENGINE = 0
    ANY = 1
    NEEDS_BASELINE = 2


@dataclass(frozen=True)
class Scope:
    backend: Backend
    model: Model
    mode: Mode
    profile: str


@dataclass(frozen=True)
class Requirement:
    id: str
    text: str
    variant: str
    setup: Setup
    stage: Stage
    needs: tuple[Capability, ...]
    where: Callable[[Scope], bool]
    # Outside `release`, only for the core models.
    costly: bool

    @property
    def family(self) -> str:
        return self.id.partition(".")[0]


def requirement(
    name: str,
    *,
    variants: Sequence[str] = (),
    setup: Setup | Mapping[str, Setup] = PLAIN,
    stage: Stage = Stage.ANY,
    needs: Sequence[Capability] = (),
    where: Callable[[Scope], bool] = lambda scope: True,
    costly: bool = False,
) -> Callable[[Check], Check]:
    """Declare a check. Its file names its family, and its docstring is its specification.

    Each of `variants` is a requirement of its own, NAME-VARIANT, which the check gets as `variant`.
    `setup` may give each variant its own.
    """

    def declare(check: Check) -> Check:
        family = Path(check.__code__.co_filename).stem.removeprefix("test_")
        text = inspect.cleandoc(check.__doc__ or "")
        declared = []
        for variant in variants or [""]:
            own = setup if isinstance(setup, Setup) else setup[variant]
            id = f"{family}.{name}-{variant}".removesuffix("-")
            declared.append(Requirement(id, text, variant, own, stage, (*needs, *own.needs), where, costly))
        check.requirements = declared  # type: ignore[attr-defined]
        return check

    return declare


def declared_by(check: object) -> Sequence[Requirement]:
    declared = getattr(check, "requirements", None) if inspect.isfunction(check) else None
    return declared or ()


@cache
def all_requirements() -> dict[str, Requirement]:
    files = (CHECKS / f"test_{family}.py" for family in FAMILIES)
    checks = (check for file in files for check in runpy.run_path(str(file)).values())
    return {declared.id: declared for check in checks for declared in declared_by(check)}
