"""A cause's one line: where it shows, by what fails against what passes, and what goes wrong there."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from vllm_conformance.causes.groups import Group, Seen
from vllm_conformance.causes.setting import LAYER, Setting
from vllm_conformance.results.text import some_of

DESIGNS = {
    "sliding-window": "a sliding window",
    "soft-cap": "a soft cap",
    "alibi": "ALiBi",
    "moe": "experts",
    "mla": "latent attention",
    "recurrent": "a recurrent state",
    "gated-delta": "gated-delta layers",
    "sparse": "sparse attention",
    "unaligned-heads": "a head size that 32 does not divide",
    "quantized": "quantised weights",
    "vision": "a vision tower",
    "encoder-decoder": "an encoder",
}


def line_for(group: Group, seen: Sequence[Seen], setting: Setting) -> str:
    first = group.cheapest_first()[0]
    if first.case["status"] == "pass":
        return f"{first.id.requirement}: {first.case.get('problem') or 'it passes, and an entry expects it to fail'}"
    [(check, _)] = Counter(root.id.requirement for root in group.roots).most_common(1)
    passed = [each for each in seen if not each.is_red and each.id.requirement == check]
    where = ", ".join([*_places(group.roots, passed, setting), *_conditions(group.roots)])
    names = list(dict.fromkeys(each.id.requirement for each in (first, *group.roots)))
    return f"{where}{': ' if where else ''}{_symptom(group, first, setting)} ({some_of(names, 2)})"


def _places(roots: Sequence[Seen], passed: Sequence[Seen], setting: Setting) -> Iterator[str]:
    if all(root.id.family == "kernel" for root in roots):
        yield "at the shapes of real models"
        return
    models = {root.id.model for root in roots}
    yield _models(models, {each.id.model for each in passed} - models, setting)
    for part in ("mode", "dtype"):
        failing = sorted({getattr(root.id, part) for root in roots})
        if any(getattr(each.id, part) not in failing for each in passed if each.id.model in models):
            yield f"in {' and '.join(failing)} only"


def _models(failing: set[str], passing: set[str], setting: Setting) -> str:
    if len(failing) > 2 and not passing:
        return "every model"
    shared = set.intersection(*(setting.marks[model] for model in failing))
    telling = shared.difference(*(setting.marks[model] for model in passing)) if passing else set()
    # One model has many layers of its own, and none of them is the likelier.
    marks = sorted(
        (mark for mark in telling if len(failing) > 1 or mark in DESIGNS), key=lambda mark: (LAYER in mark, mark)
    )
    names = some_of(sorted(failing, key=lambda model: (model != "llama", model)), 3)
    if marks:
        has = f"a {marks[0].removeprefix(LAYER)}" if LAYER in marks[0] else DESIGNS.get(marks[0], marks[0])
        return f"every model with {has} ({names})" if len(failing) > 1 else f"{names}, which has {has}"
    return f"every model but {some_of(sorted(passing), 3)}" if len(failing) > max(3, len(passing)) else names


def _conditions(roots: Sequence[Seen]) -> Iterator[str]:
    if features := _shared(root.features for root in roots):
        yield f"with {features}"
    if fields := _shared(root.fields for root in roots if root.fields or root.id.family != "sampling"):
        yield f"for requests with {fields}"


def _shared(sets: Iterable[set[str]]) -> str:
    return " and ".join(sorted(set.intersection(*own))) if (own := list(sets)) else ""


def _symptom(group: Group, first: Seen, setting: Setting) -> str:
    case = first.case
    if case["status"] in ("crash", "blocked"):
        ending = "crashes" if case["status"] == "crash" else "does not boot"
        return f"the engine {ending} at {case['place']}" if case.get("place") else _lowered(case["clause"])
    culprit = next(filter(None, (setting.culprits.get(each.case["id"]) for each in group.members)), None)
    if group.operator and (place := group.operator.case.get("place")):
        return f"{some_of(group.operator.case['culprits'], 2)} gives wrong values in {place}"
    if culprit:
        return f"{culprit['class_name']} gives wrong values in {culprit['operator']}, first at {culprit['name']}"
    return _lowered(case["clause"])


def _lowered(clause: str) -> str:
    return (clause[:1].lower() + clause[1:] if clause[1:2].islower() or clause[:2] == "A " else clause).rstrip(".")
