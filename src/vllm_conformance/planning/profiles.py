"""A profile is a file of rows in fixtures/profiles. This reads it, and says what its words stand for."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import cache

import msgspec

from vllm_conformance.backends import Backend, Mode
from vllm_conformance.core.documents import tomllib
from vllm_conformance.core.paths import FIXTURES
from vllm_conformance.models.recipes import Model
from vllm_conformance.planning.requirements import Requirement


class Checks(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    # Families, and globs over the ids of requirements.
    checks: tuple[str, ...]
    but: tuple[str, ...] = ()

    def has(self, requirement: Requirement) -> bool:
        return _names(self.checks, requirement.id) and not _names(self.but, requirement.id)


class ProfileRow(Checks, frozen=True):
    models: tuple[str, ...] = ("first",)
    modes: tuple[str, ...] = ("default",)
    dtypes: tuple[str, ...] = ("usual",)
    # Its cases on one model share a boot.
    share: bool = False

    def models_among(self, models: Sequence[Model], words_of: dict[str, set[str]]) -> list[Model]:
        """`words_of` gives each model's name, and the words that stand for it in this run."""

        def is_named(model: Model, patterns: Iterable[str]) -> bool:
            return any(fnmatchcase(word, pattern) for pattern in patterns for word in words_of[model.name])

        excluded = [pattern[1:] for pattern in self.models if pattern.startswith("!")]
        return [model for model in models if is_named(model, self.models) and not is_named(model, excluded)]

    def modes_of(self, backend: Backend) -> list[Mode]:
        meanings = {
            "baseline": [backend.mode(backend.baseline or backend.default_mode)],
            "default": [backend.mode(backend.default_mode)],
            "regional": [mode for mode in backend.modes if mode.regional],
            "variants": [mode for mode in backend.all_modes if mode.variant],
            **dict.fromkeys(("all", "by-turns"), backend.modes),
        }
        return list({mode.name: mode for word in self.modes for mode in meanings[word]}.values())


class Profile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    row: tuple[ProfileRow, ...]
    # Groups of checks that share a boot wherever they meet in a cell.
    shared: tuple[Checks, ...] = ()
    includes: str = ""


@cache
def profile(name: str) -> Profile:
    """With the rows of those that it includes."""
    own = msgspec.convert(tomllib.loads((FIXTURES / "profiles" / f"{name}.toml").read_text(encoding="utf-8")), Profile)
    below = profile(own.includes) if own.includes else Profile(())
    return Profile((*below.row, *own.row), (*below.shared, *own.shared))


@cache
def _names(patterns: tuple[str, ...], requirement: str) -> bool:
    return any(fnmatchcase(requirement, each) or requirement.startswith(f"{each}.") for each in patterns)
