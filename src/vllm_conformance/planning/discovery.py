"""Finds every check: in `conformance/`, and in the packages that vendors name in an entry point."""

from __future__ import annotations

import importlib
import re
import runpy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import entry_points
from itertools import chain, count
from pathlib import Path
from typing import Any

from vllm_conformance.backends import known_backends
from vllm_conformance.core.cases import FAMILIES, REQUIREMENT_ID
from vllm_conformance.core.errors import UsageError
from vllm_conformance.core.paths import CHECKS, CHECKS_GROUP
from vllm_conformance.planning.features import PLAIN, Setup
from vllm_conformance.planning.requirements import DECLARED, Requirement, declared_by, family_of


@dataclass(frozen=True)
class CheckFile:
    path: Path
    introduction: str
    requirements: tuple[Requirement, ...]


@cache
def own_files() -> list[CheckFile]:
    """The families of FAMILIES come first, in that order, which is the order that their cases run in."""
    rank = {family: index for index, family in enumerate(FAMILIES)}
    paths = sorted(_files_in(CHECKS), key=lambda path: rank.get(family_of(path), len(rank)))
    files = []
    for path in paths:
        try:
            files.append(_read(path, runpy.run_path(str(path))))
        except Exception as error:
            raise UsageError(f"the checks in {path} do not load: {error}") from error
    return files


@cache
def vendor_files() -> list[CheckFile]:
    files: dict[Path, CheckFile] = {}
    for point in sorted(entry_points(group=CHECKS_GROUP), key=lambda point: point.value):
        try:
            files |= {file.path: file for file in _imported(point.module)}
        except Exception as error:
            raise UsageError(
                f"the checks of entry point {point.name!r} ({point.value}) do not load: {error}"
            ) from error
    return list(files.values())


@cache
def all_requirements() -> dict[str, Requirement]:
    homes: dict[str, Path] = {}
    requirements: dict[str, Requirement] = {}
    setups: dict[str, Setup] = {PLAIN.name: PLAIN}
    for file in (*own_files(), *vendor_files()):
        for each in file.requirements:
            if each.id in homes:
                raise UsageError(f"requirement {each.id} is declared twice: in {homes[each.id]} and in {file.path}")
            if each.family in known_backends():
                raise UsageError(f"{file.path}: a family cannot have a backend's name, as both become markers")
            homes[each.id] = file.path
            requirements[each.id] = replace(each, setup=_named_apart(each.setup, setups))
    return requirements


def families() -> list[str]:
    return list(dict.fromkeys(requirement.family for requirement in all_requirements().values()))


def _named_apart(setup: Setup, named: dict[str, Setup]) -> Setup:
    """Engines are shared by name, so a set-up that merely has another's name gets a number."""
    candidates = (replace(setup, name=f"{setup.name}-{number}") for number in count(2))
    for candidate in chain([setup], candidates):
        holder = named.setdefault(candidate.name, candidate)
        if holder == candidate and holder.engine_args is candidate.engine_args:
            break
    return holder


def _files_in(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.rglob("*.py")):
        if path.name.startswith("test_"):
            yield path
        elif b"@requirement" in path.read_bytes():
            raise UsageError(f"{path} declares a check, so it must be called test_FAMILY.py")


def _imported(name: str) -> list[CheckFile]:
    """A module is one file of checks, and a package is a folder of them."""
    module = importlib.import_module(name)
    names = [
        ".".join([name, *path.relative_to(folder).with_suffix("").parts])
        for folder in getattr(module, "__path__", ())
        for path in _files_in(Path(folder))
    ]
    modules = [importlib.import_module(each) for each in names or [name]]
    files = [_read(Path(str(each.__file__)), vars(each)) for each in modules]
    if not any(file.requirements for file in files):
        raise ValueError("it declares no check")
    return files


def _read(path: Path, namespace: Mapping[str, Any]) -> CheckFile:
    collected = [value for name, value in namespace.items() if name.startswith("test") and declared_by(value)]
    requirements: list[Requirement] = []
    for check in namespace.get(DECLARED, ()):
        if check not in collected:
            raise ValueError(
                f"pytest would not collect {check.__name__}; a check is a function at the top of its file, "
                "with a name of its own that starts with test_"
            )
        requirements += declared_by(check)
    for each in requirements:
        if not re.fullmatch(REQUIREMENT_ID, each.id):
            raise ValueError(f"{each.id!r} is not FAMILY.NAME in letters, digits, hyphens and underscores")
    return CheckFile(path, (namespace.get("__doc__") or "").strip(), tuple(requirements))
