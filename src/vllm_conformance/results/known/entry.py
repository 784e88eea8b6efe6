"""One [[failure]] entry, and what it matches. Letter case never matters."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Container
from dataclasses import dataclass
from datetime import date
from functools import cached_property

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from vllm_conformance.results.text import printable

_WILDCARD = re.compile(r"[*?\[]")


def comparable(text: str) -> str:
    """A message or a signature, less what retyping it would change."""
    return " ".join(printable(text).casefold().split())


@dataclass(frozen=True)
class Glob:
    text: str

    @cached_property
    def folded(self) -> str:
        return self.text.casefold()

    @cached_property
    def fixed_start(self) -> str:
        return _WILDCARD.split(self.folded, maxsplit=1)[0]

    @property
    def is_literal(self) -> bool:
        return self.fixed_start == self.folded

    @cached_property
    def _expression(self) -> re.Pattern[str]:
        return re.compile(fnmatch.translate(self.folded))

    def matches(self, name: str) -> bool:
        name = name.casefold()
        # A pasted name matches itself even when it holds brackets.
        return name == self.folded or (not self.is_literal and self._expression.match(name) is not None)


@dataclass(frozen=True)
class KnownFailure:
    origin: str
    patterns: tuple[Glob, ...]
    status: str
    signature: str
    reason: str
    link: str = ""
    vllm: SpecifierSet | None = None
    device: Glob | None = None
    expires: date | None = None
    cpu_flag: str | None = None

    def applies_to(self, vllm_version: str, device: str) -> bool:
        if self.device is not None and not self.device.matches(device or ""):
            return False
        if self.vllm is None:
            return True
        try:
            version = Version(vllm_version or "")
        except InvalidVersion:
            return False
        # A dev build counts as the release it leads to, unless the range itself tells them apart.
        release = version.public if self.vllm.prereleases else version.base_version
        return self.vllm.contains(release, prereleases=True)

    def applies_on(self, cpu_flags: Container[str]) -> bool:
        return all((flag.lstrip("!") in cpu_flags) != flag.startswith("!") for flag in (self.cpu_flag or "").split())

    def expired(self, today: date) -> bool:
        return self.expires is not None and today > self.expires

    def fits(self, status: str, message: str) -> bool:
        return status == self.status and comparable(self.signature) in comparable(message)
