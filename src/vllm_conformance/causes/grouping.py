"""Groups a run's unexpected cases by their cause."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from vllm_conformance.causes.answers import is_plain, wrong_answers
from vllm_conformance.causes.groups import Group, Seen
from vllm_conformance.causes.owners import owner_of
from vllm_conformance.causes.setting import Setting
from vllm_conformance.causes.wording import line_for
from vllm_conformance.results.reader import Report, backend_of
from vllm_conformance.results.records import standing
from vllm_conformance.results.ruling import Cause

# No wrong number can fail these.
NOT_OF_NUMBERS = ("recompile", "mode", "dispatch", "latency")


def causes_in(reports: Sequence[Report]) -> list[Cause]:
    """The largest first. Two backends never share one."""
    every = [case for report in reports for case in report.cases]
    red = {backend_of(case["id"]) for case in every if standing(case) == "unexpected"}
    causes = []
    for backend in sorted(red):
        judged = (case for case in every if backend_of(case["id"]) == backend)
        seen = [Seen.of(case) for case in judged if standing(case) in ("pass", "unexpected")]
        setting = Setting(reports, backend)
        for group in _groups(seen, setting):
            cases = [each.case for each in group.cheapest_first()]
            line = line_for(group, seen, setting)
            causes.append(Cause(f"{backend}: {line}" if len(red) > 1 else line, owner_of(cases, setting), cases))
    return sorted(causes, key=lambda cause: (cause.cases[0]["status"] in ("error", "pass"), -len(cause.cases)))


def _groups(seen: Sequence[Seen], setting: Setting) -> list[Group]:
    alike: defaultdict[Hashable, list[Seen]] = defaultdict(list)
    for each in (each for each in seen if each.is_red):
        alike[_symptom(each)].append(each)
    errors, answers, operators = (alike.pop(name, []) for name in ("error", "answer", "operator"))
    groups = [
        *_sharing(alike.pop("ends", []), _sites),
        *_sharing(alike.pop("compiled", []), lambda each: each.case.get("culprits") or [""]),
        *_sharing(alike.pop("ignored", []), lambda each: [each.case["clause"], each.engine]),
        *map(Group, alike.values()),
        *wrong_answers(
            answers, list(_sharing(operators, lambda each: each.case.get("culprits") or [each.id])), seen, setting
        ),
    ]
    # A check may be unable to prove its point on an engine that is broken already.
    by_engine = {each.engine: group for group in groups for each in group.members if each.case["status"] != "pass"}
    only = groups[0] if len(groups) == 1 else None
    unexplained: defaultdict[Hashable, list[Seen]] = defaultdict(list)
    for each in errors:
        is_unproved = each.case.get("kind") == "unproved"
        if is_unproved and (group := by_engine.get(each.engine, only)):
            group.followers.append(each)
        else:
            unexplained[each.case.get("clause"), is_unproved and each.id.family].append(each)
    return [*groups, *map(Group, unexplained.values())]


def _symptom(seen: Seen) -> Hashable:
    case, status = seen.case, seen.case["status"]
    if status == "pass" or case.get("flaky"):
        return "entry", case.get("problem")
    if status in ("crash", "blocked"):
        return "ends"
    if status == "timeout":
        return "hangs", case["clause"]
    if status == "error":
        return "error"
    if case.get("kind") in ("compiled", "ignored", "other-mode"):
        return str(case["kind"])
    if seen.id.family in NOT_OF_NUMBERS:
        return seen.id.family, None if case.get("culprits") else case["clause"]
    return "operator" if seen.id.family == "kernel" else "answer"


def _sites(seen: Seen) -> list[Hashable]:
    """An engine that cannot serve plain requests may have overwritten its memory, and then ends anywhere."""
    case = seen.case
    line = case.get("frame") or case.get("place") or (case["clause"], *case.get("origins", ()))
    return [line, *([seen.engine] if is_plain(seen) else [])]


def _sharing(cases: Iterable[Seen], names_of: Callable[[Seen], Iterable[Hashable]]) -> Iterator[Group]:
    """Cases that have a name in common are one group, and so is any chain of such."""
    groups: list[tuple[set[Hashable], list[Seen]]] = []
    for each in cases:
        names, members = {*names_of(each)}, [each]
        for other in [group for group in groups if group[0] & names]:
            groups.remove(other)
            (names, members), earlier = other, (names, members)
            names |= earlier[0]
            members += earlier[1]
        groups.append((names, members))
    return (Group(members) for _, members in groups)
