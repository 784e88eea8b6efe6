"""Takes secrets out of text. All that a report holds passes through here as it is written."""

from __future__ import annotations

import json
import os
import re

WITHHELD = "(withheld)"
SECRET_NAME = re.compile(
    r"(KEYS?|TOKEN|SECRETS?|PASSWORD|PASSWD|PASS(?!_CONFIG)|PWD|CREDENTIALS?|AUTH|AUTHORIZATION|HEADERS?|COOKIE|(?<![A-Z])(PAT|SAS|SIG))([_-]|$)"
)
# No value may hold a quote or a backslash, so that JSON stays JSON.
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
            rf"""({_WORDS}{_QUOTE} ?[=:] ?\[?{_QUOTE})(?![\[{{(]|(?:null|None|true|false|\d{{1,4}})\b){_VALUE}""",
            r"()\b(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-)[\w-]{16,}",
        ]
    ),
    re.IGNORECASE,
)
_IN_A_URL = re.compile(r"://[^/\s:@]*:([^/\s]+)@")
# A shorter value is a placeholder or a switch, and would match innocent text.
_SHORTEST = 6


def is_secret(name: str, value: str) -> bool:
    return bool(SECRET_NAME.search(name.upper()) or _SHAPES.search(value))


def secrets_of_this_process() -> list[str]:
    """The longest first. A path is no secret, though its variable is called PWD or SSH_AUTH_SOCK."""
    values = {value for name, value in os.environ.items() if SECRET_NAME.search(name.upper()) and value[:1] != "/"}
    values |= {part for value in values for part in value.split(",")}
    values |= {password for value in os.environ.values() for password in _IN_A_URL.findall(value)}
    # A word or a number could be a part of a case's id, or of the report's own syntax.
    own = {
        each
        for each in values
        if len(each) >= _SHORTEST and not re.fullmatch(r"[\d.]+|[a-z]{1,11}|bfloat16|float\d\d", each)
    }
    return sorted(own | {json.dumps(each)[1:-1] for each in own}, key=len, reverse=True)


def without_secrets(text: str, known: list[str] | None = None) -> str:
    for secret in secrets_of_this_process() if known is None else known:
        text = text.replace(secret, WITHHELD)
    return _SHAPES.sub(lambda found: found[found.lastindex or 0] + WITHHELD, text)
