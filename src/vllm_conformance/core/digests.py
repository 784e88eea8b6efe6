"""Digests of files and values, which tell apart two things of one name and version."""

from __future__ import annotations

import hashlib
import importlib.util
import json
from collections.abc import Iterable
from pathlib import Path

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


def source_digest(packages: set[str]) -> str:
    """Tells apart builds that share a version number, such as an editable install before and after a patch."""
    files: list[Path] = []
    for spec in filter(None, map(importlib.util.find_spec, packages)):
        folders = [Path(folder) for folder in spec.submodule_search_locations or ()]
        sources = [file for folder in folders for file in folder.rglob("*") if file.suffix in (".py", ".so")]
        files += sources or [Path(getattr(spec.loader, "archive", str(spec.origin)))]
    return files_digest(files)
