"""Reads known-failure files. A mistake is reported with its file, its entry and its cause."""

from __future__ import annotations

import difflib
import re
import sys
from collections.abc import Iterable, Sequence
from datetime import date, datetime
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from vllm_conformance.core.errors import UsageError
from vllm_conformance.results.known.entry import Glob, KnownFailure, comparable
from vllm_conformance.results.known.judge import KnownFailures
from vllm_conformance.results.records import FAILURES

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT = 1
MAX_FILE_BYTES = 16 << 20
_REQUIRED = ("case", "status", "signature", "reason")
_OPTIONAL = ("link", "vllm", "device", "expires")


def load_known_failures(paths: Iterable[Path | str]) -> KnownFailures:
    return KnownFailures(entry for path in paths for entry in _read_entries(Path(path)))


def _read_entries(path: Path) -> list[KnownFailure]:
    origin = str(path)
    try:
        entries = []
        for number, table in enumerate(_failure_tables(_read_toml(path)), 1):
            origin = f"{path}, entry {number}"
            entries.append(_entry(origin, table))
        return entries
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path}: not UTF-8 text ({error.reason}); save it as UTF-8") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path}: not valid TOML: {error}") from error
    except ValueError as error:
        raise UsageError(f"{origin}: {error}") from error


def _read_toml(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"larger than the limit for a known-failure file, {MAX_FILE_BYTES >> 20} MiB")
    document: dict[str, Any] = tomllib.loads(content.decode("utf-8-sig"))
    return document


def _failure_tables(document: dict[str, Any]) -> list[dict[str, Any]]:
    tables = []
    # The version first: a newer file's other keys are not typos.
    for key, value in sorted(document.items(), key=lambda item: item[0].lower() != "format"):
        if key.lower() == "format":
            if value != FORMAT:
                raise ValueError(f"format is {value!r}, and this vllm-conformance reads format {FORMAT}")
        elif key.lower() != "failure":
            raise ValueError(f"unknown key {key!r}: each entry starts with the line [[failure]]")
        elif isinstance(value, list) and all(isinstance(table, dict) for table in value):
            tables += value
        else:
            raise ValueError("each entry starts with the line [[failure]], in double brackets")
    return tables


def _entry(origin: str, table: dict[str, Any]) -> KnownFailure:
    fields: dict[str, Any] = {}
    for key, value in table.items():
        if key.lower() not in _REQUIRED + _OPTIONAL:
            raise ValueError(f"unknown key {key!r}; {_suggest(key, _REQUIRED + _OPTIONAL)}")
        if key.lower() in fields:
            raise ValueError(f"{key.lower()!r} is given twice")
        fields[key.lower()] = value
    for key in _REQUIRED:
        if key not in fields:
            raise ValueError(f"{key!r} is missing")
    return KnownFailure(
        origin=origin,
        patterns=_patterns(fields["case"]),
        status=_status(_text("status", fields["status"])),
        signature=_text("signature", fields["signature"]),
        reason=_text("reason", fields["reason"]),
        link=_text("link", fields["link"]) if fields.get("link", "") != "" else "",
        vllm=_version_range(_text("vllm", fields["vllm"])) if "vllm" in fields else None,
        device=Glob(_text("device", fields["device"])) if "device" in fields else None,
        expires=_date(fields["expires"]) if "expires" in fields else None,
    )


def _text(key: str, value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{key!r} must be text in quotes, not {value!r}")
    if not comparable(value):
        raise ValueError(f"{key!r} is empty")
    return value.strip()


def _patterns(value: object) -> tuple[Glob, ...]:
    if value == []:
        raise ValueError("'case' is empty")
    return tuple(Glob(_text("case", each)) for each in (value if isinstance(value, list) else [value]))


def _status(text: str) -> str:
    if text.lower() == "error":
        raise ValueError("status 'error' is the suite's own fault and can never be a known failure")
    if text.lower() not in FAILURES:
        raise ValueError(f"status {text!r} is not a kind of failure; {_suggest(text, FAILURES)}")
    return text.lower()


def _version_range(text: str) -> SpecifierSet:
    try:
        return SpecifierSet(re.sub(r"\+[\w.]+", "", text))
    except InvalidSpecifier:
        raise ValueError(f'vllm = "{text}" is not a version range such as ">=0.30,<0.33"') from None


def _date(value: object) -> date:
    if isinstance(value, date):
        return value.date() if isinstance(value, datetime) else value
    try:
        return datetime.strptime(str(value).strip(), "%Y-%m-%d").date()
    except ValueError:
        raise ValueError(f"expires = {value!r} is not a date written YYYY-MM-DD") from None


def _suggest(word: str, choices: Sequence[str]) -> str:
    close = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(choices)}"
