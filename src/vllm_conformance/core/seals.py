"""Notices damage to a folder of the cache, by a list of its files' sizes, times and checksums."""

from __future__ import annotations

import contextlib
import os
import zlib
from pathlib import Path

import msgspec

SEAL = ".seal"
Stamps = dict[str, tuple[int, int, int]]


def seal(folder: Path) -> None:
    unfinished = folder / f"{SEAL}.{os.getpid()}"
    known = _stamps(folder) or {}
    unfinished.write_bytes(
        msgspec.json.encode({name: _stamp(folder / name, known.get(name)) for name in files(folder)})
    )
    unfinished.replace(folder / SEAL)


def damaged(folder: Path) -> list[str]:
    """The sealed files that are gone or have other contents. With no seal to go by, it is the seal that is named."""
    if (stamps := _stamps(folder)) is None:
        return [SEAL]
    present = set(files(folder))
    return [name for name, was in stamps.items() if name not in present or _stamp(folder / name, was)[2] != was[2]]


def files(folder: Path) -> list[str]:
    """Links to other folders are not followed. Locks hold nothing."""
    found = (os.path.join(at, name) for at, _, names in os.walk(folder) for name in names)
    own = (file for file in found if not (os.path.islink(file) or file.endswith(".lock")))
    return [name for file in own if not (name := file[len(str(folder)) + 1 :]).startswith(SEAL)]


def _stamps(folder: Path) -> Stamps | None:
    with contextlib.suppress(OSError, msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.json.decode((folder / SEAL).read_bytes(), type=Stamps)
    return None


def _stamp(file: Path, known: tuple[int, int, int] | None) -> tuple[int, int, int]:
    """A file is read only if it has been touched. No program can set the time that tells so."""
    status = file.stat()
    now = (status.st_size, status.st_ctime_ns)
    return known if known and known[:2] == now else (*now, zlib.crc32(file.read_bytes()))
