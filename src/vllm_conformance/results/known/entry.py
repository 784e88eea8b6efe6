"""One [[failure]] entry, and what it matches. Letter case never matters."""

from __future__ import annotations

import fnmatch
import math
import re
from collections.abc import Container, Iterable
from dataclasses import dataclass
from datetime import date
from functools import cached_property

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from vllm_conformance.core.meetings import spelt
from vllm_conformance.core.outcome_record import UNBOUNDED, OutcomeRecord
from vllm_conformance.results.text import printable

_WILDCARD = re.compile(r"[*?\[]")
_BETWEEN_WORDS = re.compile(r"[*?/]|\[!?.[^\]]*\]|\[.*")


def comparable(text: str) -> str:
    """A message or a signature, less what retyping it would change."""
    return " ".join(printable(text).casefold().split())


def _holds(words: Iterable[str], present: Container[str]) -> bool:
    return all((word.lstrip("!") in present) != word.startswith("!") for word in words)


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
    def words(self) -> tuple[str, ...]:
        """Texts of which each stands within one part of any id that it matches."""
        return tuple(filter(None, _BETWEEN_WORDS.split(self.folded)))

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
    statuses: tuple[str, ...]
    signature: str
    reason: str
    link: str = ""
    vllm: SpecifierSet | None = None
    device: Glob | None = None
    expires: date | None = None
    cpu_flag: str | None = None
    # Each is a set of features and kinds of traffic that together set the fault off.
    triggers: tuple[frozenset[str], ...] = ()
    # Its patterns say where the fault may show, and a case among them may pass.
    is_scope: bool = False
    # Further texts, any of which may stand in the message in place of the signature.
    more_signatures: tuple[str, ...] = ()
    max_error: float | None = None
    max_gap: float | None = None
    # The kinds of traffic that each wrong request must be, or after "!" must not be.
    requests: tuple[str, ...] = ()
    place: str = ""
    # Of a failure that names its culprits, it covers any that names none but these.
    culprits: tuple[Glob, ...] = ()
    # It is vLLM's fault and comes with the suite, so the user cannot remove it once the fault is gone.
    shipped: bool = False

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
        return _holds((self.cpu_flag or "").split(), cpu_flags)

    def expired(self, today: date) -> bool:
        return self.expires is not None and today > self.expires

    def fits(self, ended: OutcomeRecord) -> bool:
        return not self.misfit(ended)

    def misfit(self, ended: OutcomeRecord) -> str:
        """What it expects and does not find; empty if it covers the failure."""
        return self.other_kind(ended) or self._too_large(ended)

    def is_signed(self, ended: OutcomeRecord) -> bool:
        text = comparable(ended.message)
        signatures = (self.signature, *self.more_signatures)
        return ended.status in self.statuses and any(comparable(each) in text for each in signatures)

    def other_kind(self, ended: OutcomeRecord) -> str:
        if not self.is_signed(ended):
            return f"{' or '.join(self.statuses)} with {self.signature!r} in the message"
        if ended.trigger is not None and self.triggers and frozenset(ended.trigger) not in self.triggers:
            return f"the set {' or '.join(map(spelt, self.triggers))} to fail"
        if self.place and comparable(self.place) != comparable(ended.place):
            return f"it at {self.place}, and not at {ended.place or 'an unknown place'}"
        others = [name for name in ended.culprits if not any(each.matches(name) for each in self.culprits)]
        if self.culprits and (others or not ended.culprits):
            return f"only its own culprits, and not {', '.join(others) or 'unknown ones'}"
        wrong = ended.wrong_requests
        if self.requests and not (wrong and all(_holds(self.requests, kinds) for kinds in wrong)):
            return f"only requests with {' '.join(self.requests)} to be wrong"
        return ""

    def _too_large(self, ended: OutcomeRecord) -> str:
        for name, size, most in (("an error", ended.error, self.max_error), ("a gap", ended.gap, self.max_gap)):
            if size is not None and most is not None and size > most:
                return f"{name} of at most {most:g}, and this one is {size if size < UNBOUNDED else math.inf:.3g}"
        return ""

    def covers(self, case_id: str) -> bool:
        return any(pattern.matches(case_id) for pattern in self.patterns)
