"""Holds results against known-failure entries, and the entries against the suite."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cache

from vllm_conformance.backends import known_backends
from vllm_conformance.core.digests import json_digest
from vllm_conformance.core.outcome_record import OutcomeRecord
from vllm_conformance.results.known.entry import Glob, KnownFailure
from vllm_conformance.results.known.index import CaseIndex
from vllm_conformance.results.known.triggers import Triggers
from vllm_conformance.results.records import Record

# Which of these there are depends on the vLLM and the plugins of each run.
OF_AN_ARCHITECTURE = re.compile(r"(For[A-Z*]\w*|Model)/")


@dataclass(frozen=True)
class Judgement:
    known: bool = False
    reason: str = ""
    link: str = ""
    problem: str = ""
    # The reason of a shipped entry that expected this case to fail, where it passed.
    fixed: str = ""
    # It is known as a fault of vLLM's, by an entry that comes with the suite.
    shipped: bool = False


class KnownFailures:
    def __init__(self, entries: Iterable[KnownFailure] = ()) -> None:
        self.entries = tuple(entries)
        # Drafted files list thousands of plain ids, which need no search.
        self._by_id: dict[str, list[int]] = {}
        globs = [(pattern, at) for at, entry in enumerate(self.entries) for pattern in entry.patterns]
        counts = Counter(word for pattern, _ in globs for word in pattern.words)
        # A glob is tried only on ids that hold its rarest word.
        self._by_word: dict[str, list[tuple[Glob, int]]] = {}
        self._by_part: dict[str, list[tuple[Glob, int]]] = {}
        for pattern, position in globs:
            self._by_id.setdefault(pattern.folded, []).append(position)
            if not pattern.is_literal:
                rarest = min(pattern.words, key=lambda word: (counts[word], -len(word)), default="")
                self._by_word.setdefault(rarest, []).append((pattern, position))

    @property
    def digest(self) -> str:
        """Of what the entries excuse, wherever their files lie and however they explain it."""
        words = ("origin", "reason", "link", "triggers")
        excused = ([str(value) for name, value in vars(each).items() if name not in words] for each in self.entries)
        return f"{len(self.entries)} entries, {json_digest(sorted(excused))[:8]}"

    @property
    def own(self) -> KnownFailures:
        return KnownFailures(entry for entry in self.entries if not entry.shipped)

    def on_cpu(self, flags: Collection[str]) -> KnownFailures:
        """Without the entries for an instruction set that the host lacks. One CPU name covers many of those."""
        return KnownFailures(entry for entry in self.entries if entry.applies_on(flags))

    def judge(self, case_id: str, ended: OutcomeRecord, vllm_version: str, device: str, today: date) -> Judgement:
        status = ended.status
        if status in ("error", "unsupported"):
            return Judgement()
        matching = [entry for entry in self._matching(case_id) if entry.applies_to(vllm_version, device)]
        matching = [entry for entry in matching if not (entry.is_scope and entry.other_kind(ended))]
        if not matching:
            return Judgement()
        if status == "pass":
            if all(entry.shipped for entry in matching):
                return Judgement(fixed=matching[0].reason, link=matching[0].link)
            matching = [entry for entry in matching if not entry.shipped]
        misfits = {entry: entry.misfit(ended) for entry in matching}
        current = [entry for entry in matching if not entry.expired(today)]
        for entry in current:
            if status == "pass":
                problem = f"unexpected pass: {entry.origin} expects {' or '.join(entry.statuses)}; remove or narrow it"
                return Judgement(True, entry.reason, entry.link, problem)
            if not misfits[entry]:
                return Judgement(True, entry.reason, entry.link, shipped=entry.shipped)
        for entry in matching:
            if status == "pass" or not misfits[entry]:
                return Judgement(problem=_expiry(entry))
        # One that fails only by its size or its place says more than one with another signature.
        entry = max(current or matching, key=lambda entry: entry.is_signed(ended))
        return Judgement(problem=f"another kind of failure: {entry.origin} expects {misfits[entry]}")

    def triggers(self, case_id: str, requirements: Iterable[str], vllm_version: str, device: str) -> Triggers:
        ids = [f"{case_id.rpartition('/')[0]}/{requirement}" for requirement in requirements]
        entries = [entry for entry in self.entries if entry.applies_to(vllm_version, device)]
        return Triggers(
            tuple(entry for entry in entries if entry.triggers and any(map(entry.covers, ids))),
            tuple(entry for entry in entries if entry.covers(case_id)),
        )

    def expired(self, backends: Collection[str], vllm_version: str, device: str, today: date) -> list[str]:
        past = (entry for entry in self.entries if entry.expired(today) and entry.applies_to(vllm_version, device))
        return [_expiry(entry) for entry in past if any(_concerned(each, backends) for each in entry.patterns)]

    def problems(
        self,
        backends: Collection[str],
        cases_of: Callable[[str], Sequence[str]],
        vllm_version: str,
        device: str,
        today: date,
    ) -> list[str]:
        """Expired entries and dead patterns, the same however narrow the run."""

        @cache
        def index(backend: str) -> CaseIndex | None:
            return CaseIndex(ids) if (ids := cases_of(backend)) else None

        found = self.expired(backends, vllm_version, device, today)
        for entry in (entry for entry in self.entries if entry.applies_to(vllm_version, device)):
            for pattern in entry.patterns:
                if flaw := _flaw(pattern, backends, index):
                    found.append(f"{entry.origin}: the pattern {pattern.text!r} {flaw}")
        return found

    def scopes(
        self, backend: str, cases: Sequence[Record], whole: Sequence[str], vllm_version: str, device: str
    ) -> list[Record]:
        """For each cause with a scope, how much of that ran and failed. Only all shards together can show it stale."""
        ran, counts = {case["id"]: case for case in cases}, defaultdict[str, Counter[str]](Counter)
        for case_id in {*whole, *ran} if any(entry.is_scope for entry in self.entries) else ():
            entries = [
                each for each in self._matching(case_id) if each.is_scope and each.applies_to(vllm_version, device)
            ]
            for reason in {entry.reason for entry in entries}:
                case, alike = ran.get(case_id), [entry for entry in entries if entry.reason == reason]
                judged = bool(case and any(_cleared(entry, case) for entry in alike))
                failed = bool(case and any(_failed_as(entry, case) for entry in alike))
                counts[reason].update(cases=1, ran=int(bool(case)), judged=int(judged), failed=int(failed))
        return [{"type": "scope", "backend": backend, "entry": reason, **counts[reason]} for reason in sorted(counts)]

    def _matching(self, case_id: str) -> list[KnownFailure]:
        return [self.entries[position] for position in sorted(self._positions(case_id))]

    def _positions(self, case_id: str) -> set[int]:
        parts = case_id.casefold().split("/")
        for part in set(parts) - self._by_part.keys():
            self._by_part[part] = [each for word, globs in self._by_word.items() if word in part for each in globs]
        positions = {at for part in parts for pattern, at in self._by_part[part] if pattern.matches(case_id)}
        return positions.union(self._by_id.get(case_id.casefold(), ()))


def _failed_as(entry: KnownFailure, case: Record) -> bool:
    return not entry.other_kind(OutcomeRecord.of(case))


def _cleared(entry: KnownFailure, case: Record) -> bool:
    """A combination keeps a trigger's parts apart, so its pass says nothing unless it has served them together."""
    if entry.triggers and case["family"] == "combination":
        return any(each["outcome"] == "right" and {*each["of"]} in entry.triggers for each in case.get("meetings", ()))
    return bool(case["status"] == "pass")


def _expiry(entry: KnownFailure) -> str:
    return f"{entry.origin} expired on {entry.expires}"


def _concerned(pattern: Glob, backends: Collection[str]) -> list[str]:
    parts = pattern.folded.split("/")
    first = Glob(parts[0])
    if len(parts) == 5 or first.is_literal:
        return [backend for backend in backends if first.matches(backend)]
    # In a shorter pattern, a star may reach past the backend's name.
    return [backend for backend in backends if backend.casefold().startswith(first.fixed_start)]


def _flaw(pattern: Glob, backends: Collection[str], index: Callable[[str], CaseIndex | None]) -> str:
    concerned = _concerned(pattern, backends)
    if not concerned:
        first = Glob(pattern.folded.partition("/")[0])
        if first.is_literal and index(first.text) is None:
            return f"starts with {first.text!r}, which is no known backend"
        return ""
    if OF_AN_ARCHITECTURE.search(pattern.text):
        return ""
    # A pattern for several backends is sound if one of them has such a case, though the one in hand may not.
    for backend in dict.fromkeys([*concerned, *_concerned(pattern, known_backends())]):
        if (ids := index(backend)) and ids.has_match(pattern):
            return ""
    return f"matches no case of {' or '.join(sorted(concerned))}"
