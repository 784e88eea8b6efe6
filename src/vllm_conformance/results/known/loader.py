"""Reads known-failure files. A mistake is reported with its file, its entry and its cause."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from datetime import date, datetime
from pathlib import Path
from typing import Annotated, Any

import msgspec
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from vllm_conformance.backends import known_backends
from vllm_conformance.core.documents import tomllib, typed_table
from vllm_conformance.core.errors import UsageError
from vllm_conformance.core.meetings import OF_A_REQUEST, PARTS
from vllm_conformance.core.spelling import require_known, suggestion
from vllm_conformance.results.known.entry import Glob, KnownFailure, comparable
from vllm_conformance.results.known.judge import KnownFailures
from vllm_conformance.results.records import FAILURES

FORMAT = 1
MAX_FILE_BYTES = 16 << 20
_Text = Annotated[str, msgspec.Meta(description="text in quotes")]
_Texts = Annotated[str | list[str], msgspec.Meta(description="text in quotes, or a list of such")]
_OptionalText = Annotated[str | None, msgspec.Meta(description="text in quotes")]
_Bound = Annotated[Annotated[float, msgspec.Meta(gt=0)] | None, msgspec.Meta(description="a number above 0")]


class FailureTable(msgspec.Struct):
    status: _Texts
    signature: _Texts
    reason: _Text
    case: _Texts = []
    scope: _Texts = []
    link: _Text = ""
    vllm: _OptionalText = None
    device: _OptionalText = None
    cpu_flag: _OptionalText = None
    trigger: _Texts = []
    max_error: _Bound = None
    max_gap: _Bound = None
    requests: _Text = ""
    place: _Text = ""
    culprits: _Texts = []
    # A date, with or without quotes.
    expires: Any = None


def load_known_failures(paths: Iterable[Path | str], shipped: Iterable[Path] = ()) -> KnownFailures:
    own = [entry for path in paths for entry in _read_entries(Path(path))]
    return KnownFailures([*own, *(_as_shipped(entry) for path in shipped for entry in _read_entries(path))])


def _as_shipped(entry: KnownFailure) -> KnownFailure:
    """A backend has the faults of those that it extends."""
    inherited = (
        Glob(backend.name + pattern.text.removeprefix(base))
        for backend in known_backends().values()
        for base in backend.bases
        for pattern in entry.patterns
        if pattern.text.startswith(f"{base}/")
    )
    return replace(entry, shipped=True, patterns=(*entry.patterns, *inherited))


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
    written = typed_table(table, FailureTable, "key")
    if written.case and written.scope:
        raise ValueError("it has both 'case' and 'scope'; every case must fail, and in a scope some may pass")
    if not {"case", "scope"} & {key.lower() for key in table}:
        raise ValueError("'case' is missing")
    patterns = _listed(written.case or written.scope)
    signatures = [_filled("signature", each) for each in _listed(written.signature) or [""]]
    return KnownFailure(
        origin=origin,
        patterns=tuple(Glob(_filled("case", each)) for each in patterns or [""]),
        statuses=tuple(_status(_filled("status", each)) for each in _listed(written.status) or [""]),
        signature=signatures[0],
        more_signatures=tuple(signatures[1:]),
        max_error=written.max_error,
        max_gap=written.max_gap,
        requests=_requests(written.requests),
        place=written.place.strip(),
        culprits=tuple(Glob(_filled("culprits", each)) for each in _listed(written.culprits)),
        reason=_filled("reason", written.reason),
        link=written.link.strip(),
        vllm=None if written.vllm is None else _version_range(_filled("vllm", written.vllm)),
        device=None if written.device is None else Glob(_filled("device", written.device)),
        expires=None if written.expires is None else _date(written.expires),
        cpu_flag=None if written.cpu_flag is None else _filled("cpu_flag", written.cpu_flag).lower(),
        triggers=tuple(map(_trigger, _listed(written.trigger))),
        is_scope=bool(written.scope),
    )


def _listed(texts: str | list[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else texts


def _words(text: str) -> list[str]:
    return re.findall(r"[^+,\s]+", text.lower().replace("_", "-"))


def _requests(text: str) -> tuple[str, ...]:
    require_known("kind of request", [word.lstrip("!") for word in _words(text)], OF_A_REQUEST)
    return tuple(_words(text))


def _trigger(text: str) -> frozenset[str]:
    parts = _words(_filled("trigger", text))
    require_known("part of a trigger", parts or [text], PARTS)
    return frozenset(parts)


def _filled(key: str, text: str) -> str:
    if not comparable(text):
        raise ValueError(f"{key!r} is empty")
    return text.strip()


def _status(text: str) -> str:
    if text.lower() == "error":
        raise ValueError("status 'error' is the suite's own fault and can never be a known failure")
    if text.lower() not in FAILURES:
        raise ValueError(f"status {text!r} is not a kind of failure; {suggestion(text, FAILURES)}")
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
