"""Keeps secrets out of a report. A value is withheld where it enters, and only free text is searched."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from vllm_conformance.core.tables import opened

WITHHELD = "(withheld)"
_NAMES = (
    r"(?:KEYS?|TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|PASS(?![_-]CONFIG)|PWD|CREDENTIALS?|AUTH|AUTHORIZATION"
    r"|HEADERS?|COOKIE|LICEN[CS]E|(?<![A-Z])(?:PAT|SAS|SIG|DSN))"
)
SECRET_NAME = re.compile(rf"{_NAMES}([_-]|$)")
# A number counts things such as tokens and key heads, unless its name ends in one of those words.
_SECRET_NUMBER = re.compile(rf"{_NAMES}(?<!PER[_-]TOKEN)$")
_VALUE = r"""[^\s"'\\&,;)]+"""
_QUOTE = r"""(?:\\*["'])?"""
_WORDS = (
    r"(?:api[-_]?keys?|(?:access|auth|hf|hub|session|security)[-_]?token"
    r"|secret(?:[-_]?(?:access[-_]?)?key)?|passwd|password)"
)
# Each has what stays as its first group, and the secret after it.
_SHAPES = re.compile(
    "|".join(
        [
            r"""(://)[^/\s"'\\]+(?=@)""",
            rf"(\b(?:bearer|authorization: basic) +)(?=\S{{4}}){_VALUE}",
            rf"(--[\w-]*(?:{_WORDS}|token)(?:[= ]|{_QUOTE}, {_QUOTE}){_QUOTE})(?![-(]){_VALUE}",
            rf"([?&][\w-]*(?:sig|signature|token|key|credential)=)(?!\(){_VALUE}",
            *(rf"""({_WORDS}{_QUOTE} ?[=:] ?\[?\\*{mark})(?!\()[^{mark}\\\n]+""" for mark in "\"'"),
            rf"""({_WORDS}{_QUOTE} ?[=:] ?\[?)(?![\[{{(]|(?:null|None|true|false|\d{{1,4}})\b){_VALUE}""",
            # A token has a long run of random characters, which a name such as hf_llama3_8b_instruct lacks.
            r"()\b(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-)(?=[\w-]*[a-z\d]{16})[\w-]+",
        ]
    ),
    re.IGNORECASE,
)
_IN_A_URL = re.compile(r"://[^/\s:@]*:([^/\s]+)@")
# A shorter value is a placeholder or a switch, and would match innocent text.
_SHORTEST = 6
_from_arguments: set[str] = set()


def is_secret(name: str, value: str) -> bool:
    return bool(SECRET_NAME.search(name.upper())) or without_secrets(value) != value


def shown(name: str, value: object) -> Any:
    """An argument as JSON, less its secrets."""
    if isinstance(value, list | tuple):
        return [shown(name, each) for each in value]
    if _is_named_secret(name, value):
        return WITHHELD
    if isinstance(value, Mapping):
        return {str(key): shown(str(key), each) for key, each in value.items()}
    if value is None or isinstance(value, int | float):
        return value
    if (table := opened(value)) and (safe := shown(name, table)) != table:
        return json.dumps(safe)
    return WITHHELD if is_secret("", str(value)) else str(value)


def remember_secrets(arguments: Mapping[str, Any]) -> None:
    """An engine prints its arguments, so from now on these values are looked for in free text."""
    _from_arguments.update(_secrets_in("", arguments, False))


def without_secrets(text: str) -> str:
    for secret in _known() if text else ():
        if len(secret) < _SHORTEST:
            text = re.sub(rf"""(?<=["']){re.escape(secret)}(?=\\*["'])""", WITHHELD, text)
        else:
            text = text.replace(secret, WITHHELD)
    return _SHAPES.sub(lambda found: found[found.lastindex or 0] + WITHHELD, text)


def _is_named_secret(name: str, value: object) -> bool:
    if value is None or isinstance(value, bool):
        return False
    return bool((_SECRET_NUMBER if isinstance(value, int | float) else SECRET_NAME).search(name.upper()))


def _secrets_in(name: str, value: object, within_one: bool) -> Iterator[str]:
    if isinstance(value, list | tuple):
        yield from (secret for each in value for secret in _secrets_in(name, each, within_one))
        return
    secret = within_one or _is_named_secret(name, value)
    if isinstance(value, Mapping):
        yield from (found for key, each in value.items() for found in _secrets_in(str(key), each, secret))
    elif table := opened(value):
        yield from _secrets_in(name, table, secret)
    elif value and value is not True:
        yield from [str(value)] if secret else _IN_A_URL.findall(str(value))


def _known() -> list[str]:
    """Each in every way that Python and JSON quote it, and the longest first."""
    spellings = _from_environment() | _from_arguments
    for _ in range(2):
        spellings |= {quoted[1:-1] for each in spellings for quoted in (repr(each), json.dumps(each))}
    return sorted(spellings, key=len, reverse=True)


def _from_environment() -> set[str]:
    """A path is no secret, though its variable is called PWD or SSH_AUTH_SOCK. Nor is a plain word or a version."""
    values = {value for name, value in os.environ.items() if SECRET_NAME.search(name.upper()) and value[:1] != "/"}
    values |= {part for value in values for part in value.split(",")}
    values |= {password for value in os.environ.values() for password in _IN_A_URL.findall(value)}
    innocent = re.compile(r"\d*\.[\d.]+|[a-z]{1,11}|bfloat16|float\d\d")
    return {each for each in values if len(each) >= _SHORTEST and not innocent.fullmatch(each)}
