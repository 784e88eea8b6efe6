"""Digests of files and values, which tell apart two things of one name and version."""

from __future__ import annotations

import hashlib
import importlib.util
import json
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from vllm_conformance.core.paths import CHECKS, FIXTURES, PACKAGE

BLOCK_BYTES = 2**20


def json_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def files_digest(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for file in sorted(filter(Path.is_file, files)):
        digest.update(file.name.encode())
        with file.open("rb") as stream:
            while block := stream.read(BLOCK_BYTES):
                digest.update(block)
    return digest.hexdigest()[:16]


def source_files(packages: set[str]) -> dict[str, Path]:
    """By their names from the package down."""
    files: dict[str, Path] = {}
    for spec in filter(None, map(importlib.util.find_spec, sorted(packages))):
        sources = {
            str(file.relative_to(folder.parent)): file
            for folder in map(Path, spec.submodule_search_locations or ())
            for file in sorted(folder.rglob("*"))
            if file.suffix in (".py", ".so")
        }
        files |= sources or {spec.name: Path(getattr(spec.loader, "archive", str(spec.origin)))}
    return files


def source_digest(packages: set[str]) -> str:
    """Tells apart builds that share a version number, such as an editable install before and after a patch."""
    return files_digest(source_files(packages).values())


@cache
def suite_digest() -> str:
    """Of the code, the checks and their data. The shipped known failures are told apart by a digest of their own."""
    files = {*PACKAGE.rglob("*.py"), *CHECKS.rglob("*.py"), *FIXTURES.rglob("*.toml")}
    return json_digest(sorted(files_digest([file]) for file in files if file.parent.name != "known-failures"))
