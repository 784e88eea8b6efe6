"""Holds results against known-failure entries, and the entries against the suite."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cache

from vllm_conformance.backends import known_backends
from vllm_conformance.core.errors import UsageError
from vllm_conformance.results.known.entry import Glob, KnownFailure


@dataclass(frozen=True)
class Judgement:
    known: bool = False
    reason: str = ""
    link: str = ""
    problem: str = ""


class KnownFailures:
    def __init__(self, entries: Iterable[KnownFailure] = ()) -> None:
        self.entries = tuple(entries)
        # Drafted files list thousands of plain ids, which need no search.
        self._by_id: dict[str, list[int]] = {}
        self._globs: list[tuple[Glob, int]] = []
        for position, entry in enumerate(self.entries):
            for pattern in entry.patterns:
                if pattern.is_literal:
                    self._by_id.setdefault(pattern.folded, []).append(position)
                else:
                    self._globs.append((pattern, position))

    def on_cpu(self, flags: Collection[str]) -> KnownFailures:
        """Without the entries for an instruction set that the host lacks. One CPU name covers many of those."""
        return KnownFailures(entry for entry in self.entries if entry.applies_on(flags))

    def judge(self, case_id: str, status: str, message: str, vllm_version: str, device: str, today: date) -> Judgement:
        if status in ("error", "unsupported"):
            return Judgement()
        matching = [entry for entry in self._matching(case_id) if entry.applies_to(vllm_version, device)]
        if not matching:
            return Judgement()
        current = [entry for entry in matching if not entry.expired(today)]
        for entry in current:
            if status == "pass":
                problem = f"unexpected pass: {entry.origin} expects {entry.status}; remove or narrow it"
                return Judgement(True, entry.reason, entry.link, problem)
            if entry.fits(status, message):
                return Judgement(True, entry.reason, entry.link)
        for entry in matching:
            if status == "pass" or entry.fits(status, message):
                return Judgement(problem=_expiry(entry))
        entry = (current or matching)[0]
        expected = f"{entry.status} with {entry.signature!r} in the message"
        return Judgement(problem=f"another kind of failure: {entry.origin} expects {expected}")

    def problems(
        self,
        backends: Collection[str],
        release_cases: Callable[[str], Sequence[str]],
        vllm_version: str,
        device: str,
        today: date,
    ) -> list[str]:
        """Expired entries and dead patterns, the same however narrow the run."""

        @cache
        def release(backend: str) -> frozenset[str] | None:
            try:
                return frozenset(case_id.casefold() for case_id in release_cases(backend))
            except UsageError:
                return None

        found = []
        for entry in self.entries:
            if not entry.applies_to(vllm_version, device):
                continue
            if entry.expired(today) and any(_concerned(each, backends) for each in entry.patterns):
                found.append(_expiry(entry))
            for pattern in entry.patterns:
                if flaw := _flaw(pattern, backends, release):
                    found.append(f"{entry.origin}: the pattern {pattern.text!r} {flaw}")
        return found

    def _matching(self, case_id: str) -> list[KnownFailure]:
        positions = {position for pattern, position in self._globs if pattern.matches(case_id)}
        positions.update(self._by_id.get(case_id.casefold(), ()))
        return [self.entries[position] for position in sorted(positions)]


def _expiry(entry: KnownFailure) -> str:
    return f"{entry.origin} expired on {entry.expires}"


def _concerned(pattern: Glob, backends: Collection[str]) -> list[str]:
    parts = pattern.folded.split("/")
    first = Glob(parts[0])
    if len(parts) == 5 or first.is_literal:
        return [backend for backend in backends if first.matches(backend)]
    # In a shorter pattern, a star may reach past the backend's name.
    return [backend for backend in backends if backend.casefold().startswith(first.fixed_start)]


def _flaw(pattern: Glob, backends: Collection[str], release: Callable[[str], frozenset[str] | None]) -> str:
    concerned = _concerned(pattern, backends)
    if not concerned:
        first = Glob(pattern.folded.partition("/")[0])
        if first.is_literal and release(first.text) is None:
            return f"starts with {first.text!r}, which is no known backend"
        return ""
    # A pattern for several backends is sound if one of them has such a case, though the one in hand may not.
    for backend in dict.fromkeys([*concerned, *_concerned(pattern, known_backends())]):
        ids = release(backend) or frozenset()
        if pattern.folded in ids or (not pattern.is_literal and any(map(pattern.matches, ids))):
            return ""
    return f"matches no case in the release list of {' or '.join(sorted(concerned))}"
