"""The caller's variables that may set a fault off, and a command that carries them to another shell."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path

from vllm_conformance.core.secrets import is_secret
from vllm_conformance.engine.environment import CALLERS, FORCED, HARMLESS, PLAIN_VALUE, RELEVANT, switches_in

_QUOTED = re.compile(rb"""["']([\w.+-]{1,64})["']""")
_ASSIGNMENT = re.compile(r"\w+=")


def callers_switches(sources: Mapping[str, Path]) -> dict[str, str | None]:
    """A word that stands in the stack's own source is no secret, and a name that a plugin quotes is its switch."""
    own = (file for name, file in sources.items() if name == "vllm/envs.py" or not name.startswith("vllm/"))
    words = {word.decode() for file in own if file.suffix == ".py" for word in _QUOTED.findall(file.read_bytes())}
    names = {*json.loads(os.environ.get(CALLERS, "[]"))} & os.environ.keys() - FORCED.keys()
    prefixes = tuple({f"{name.partition('/')[0].partition('_')[0].upper()}_" for name in sources})
    read = (name for name in names if RELEVANT.match(name) or name.startswith(prefixes) or _is_quoted(name, words))

    def is_shown(name: str, value: str) -> bool:
        is_plain = HARMLESS.match(name) or PLAIN_VALUE.fullmatch(value) or {*re.split("[ ,]", value)} <= words
        return bool(is_plain) and not is_secret(name, value)

    values = switches_in({name: os.environ[name] for name in sorted(read) if not name.endswith("_VERSION")})
    return {name: value if is_shown(name, value) else None for name, value in values.items()}


def _is_quoted(name: str, words: set[str]) -> bool:
    """Those of the shell itself, such as HOME, have no prefix."""
    return name in words and "_" in name


def with_switches(command: str, switches: Mapping[str, str | None]) -> str:
    shown = [f"{name}={value}" for name, value in switches.items() if value is not None]
    withheld = [name for name, value in switches.items() if value is None and name.isidentifier()]
    before = f"{shlex.join(['env', *shown])} " if shown else ""
    return f"{before}{command}" + (f" # Set {', '.join(withheld)} as the run had." if withheld else "")


def parted(line: str) -> tuple[dict[str, str], list[str]]:
    """The variables and the command that `with_switches` joined."""
    words = list(takewhile("#".__ne__, shlex.split(line)))
    if words[:1] != ["env"]:
        return {}, words
    given = list(takewhile(_ASSIGNMENT.match, words[1:]))
    return dict(word.partition("=")[::2] for word in given), words[1 + len(given) :]
