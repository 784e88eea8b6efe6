"""Traces wrong answers to their causes. One fault fails many checks, so it takes evidence to tell two apart."""

from __future__ import annotations

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from vllm_conformance.causes.groups import Group, Seen
from vllm_conformance.causes.setting import LAYER, Setting

# The plainest check of each kind of model.
PLAIN = ("parity.", "quantization.parity", "pooling.alone", "multimodal.single")
# A fault is taken to be in what some models share, once this share of them shows it.
OF_ALL_MODELS, OF_A_MARK = 0.5, 0.75
# An error that is under so many times its limit may well stay under it in a model that has the same fault.
SUBTLE = 2.0
# One that is so many times its limit, or so many times that of most models, is no slight inaccuracy.
FAR_OFF = 8.0
# An operator that is wrong in this share of its calls is taken to be wrong in a tiny model too.
BROADLY = 0.3
# The most by which logprobs with some RMS error can put a wrong token ahead.
GAP_PER_ERROR = 10
# A skewed distribution counts as a gap of this size.
LEAST_SKEW = 3
# More settings than this do not go wrong one by one, and more checks of images do not fail for another reason.
MOST_BY_CHANCE = 2


def wrong_answers(
    wrong: Sequence[Seen], operators: Sequence[Group], seen: Sequence[Seen], setting: Setting
) -> list[Group]:
    # Checks come in pairs, with and without logprobs. The one with them says more, so the other goes where it goes.
    with_logprobs = {(each.id.cell, _stem(each)): each for each in wrong if each.id.requirement.endswith("-logprobs")}
    pairs = {
        each: with_logprobs.get((each.id.cell, _stem(each)))
        for each in wrong
        if each.id.requirement.endswith("-tokens")
    }
    twins = {each: twin for each, twin in pairs.items() if twin and not _is_beyond(each, [twin])}
    groups = _traced([each for each in wrong if each not in twins], seen, setting)
    group_of = {each: group for group in groups for each in group.members}
    for each, twin in twins.items():
        group_of[twin].followers.append(each)
    return _with_operators(groups, operators, setting)


def _traced(wrong: Sequence[Seen], seen: Sequence[Seen], setting: Setting) -> list[Group]:
    by_model = _by_models([*filter(is_plain, wrong)], [*filter(is_plain, seen)], setting)
    rest = _left_by(by_model, wrong, _follows_the_model)
    # Where plain parity could not be judged, it may well be wrong too.
    judged = {each.id.model for each in seen if is_plain(each) and each.case["status"] in ("pass", "fail")}
    for group in by_model[:1]:
        unjudged = {each: None for each in rest if each.id.model not in judged and _follows_the_model(each, group)}
        group.followers += unjudged
        rest = [each for each in rest if each not in unjudged]

    # What is left needs some traffic, some setting or some feature.
    of_state = [each for each in rest if _is_measured_wrong(each) and not (each.features or _is_of_sampler(each))]
    of_images = [each for each in of_state if each.id.family == "multimodal"]
    is_of_images = len({each.id.requirement for each in of_images}) > MOST_BY_CHANCE
    parts = [[each for each in of_state if each not in of_images], of_images] if is_of_images else [of_state]
    by_state = [group for part in parts for group in _by_models(part, _same_checks(part, seen), setting)]
    rest = _left_by(by_state, rest, _follows_state)

    by_setting = _by_settings(
        [each for each in rest if not each.features and _is_of_sampler(each) and _has_numbers(each)]
    )
    rest = _left_by(by_setting, rest, _follows_setting)

    by_feature = _by_commonest(rest, _leads)
    # Draws that depend on each other also skew the distribution.
    of_draws = [group for group in by_feature if all(map(_is_of_sampler, group.roots)) and not group.roots[0].features]
    for group in [group for group in by_setting if of_draws and not any(map(_is_measured_wrong, group.members))]:
        of_draws[0].followers += group.members
        by_setting.remove(group)
    return [*by_model, *by_state, *by_setting, *by_feature]


def _same_checks(wrong: Sequence[Seen], seen: Sequence[Seen]) -> list[Seen]:
    checks = {each.id.requirement for each in wrong}
    return [each for each in seen if each.id.requirement in checks]


def _leads(each: Seen) -> set[str]:
    if _has_numbers(each) and each.features:
        return each.features
    if _is_of_sampler(each):
        return {"seeds" if "seed" in each.id.requirement else "draws", each.case["clause"]}
    # A clause that names culprits differs with them.
    return {each.id.requirement.partition("-")[0] if each.case.get("culprits") else each.case["clause"]}


def is_plain(each: Seen) -> bool:
    return each.id.requirement.startswith(PLAIN)


def _has_numbers(each: Seen) -> bool:
    """Wrong logits could fail it so. They could not make a seed differ, or a text be cut in the wrong place."""
    is_skewed = each.case.get("wrong_requests") or each.case.get("kind") == "skewed"
    return _is_measured_wrong(each) or bool(is_skewed) or each.id.requirement.startswith("speculation.drafts")


def _is_measured_wrong(each: Seen) -> bool:
    return bool(each.excess > 1 or each.case.get("gap") or each.case.get("kind") == "malformed")


def _is_of_sampler(each: Seen) -> bool:
    """It is about a sampling setting, and the model's own numbers were not found wrong."""
    asks = each.id.requirement.startswith(("sampling.", "scheduling.field-", "scheduling.chunked-seed"))
    is_malformed = each.case.get("kind") == "malformed" and (asks or each.id.family == "scheduling")
    return (each.excess <= 1 and bool(asks or each.fields)) or is_malformed or _sampler_is_proved_wrong(each)


def _sampler_is_proved_wrong(each: Seen) -> bool:
    """Its logprobs are right, and rule its own tokens out."""
    wrong = each.case.get("wrong_requests") or [()]
    return bool(each.case.get("gap") and 0 < each.excess <= 1 and all("logprobs" in kinds for kinds in wrong))


def _is_beyond(each: Seen, wrong_logprobs: Sequence[Seen]) -> bool:
    """The sampler errs by more than logprobs that are only a little off can explain."""
    if not (_is_of_sampler(each) and all(1 < other.excess < FAR_OFF for other in wrong_logprobs)):
        return False
    gap = each.case.get("gap") or (LEAST_SKEW if each.case.get("kind") == "skewed" else 0)
    return bool(gap > GAP_PER_ERROR * max(other.case.get("error") or math.inf for other in wrong_logprobs))


def _follows_the_model(each: Seen, group: Group) -> bool:
    own = [root for root in group.roots if root.id.model == each.id.model and root.excess] or group.roots
    return _has_numbers(each) and not _is_beyond(each, own) and not _sampler_is_proved_wrong(each)


def _follows_state(each: Seen, group: Group) -> bool:
    """A fault that only one plain check sees is too narrow to reach an engine with a feature."""
    is_wide = len({root.id.requirement for root in group.roots}) > 1
    return is_wide and (_follows_the_model(each, group) or (_is_of_sampler(each) and not _has_numbers(each)))


def _follows_setting(each: Seen, group: Group) -> bool:
    if not _has_numbers(each):
        # A setting that reaches other requests upsets any check of a busy batch.
        leaks = each.id.family == "scheduling" and any(root.case.get("gap") and not root.fields for root in group.roots)
        return leaks or any(_stem(root) == _stem(each) for root in group.roots)
    return each.excess <= 1 and any(
        each.fields & root.fields or not (each.fields and root.fields) for root in group.roots
    )


def _left_by(groups: Sequence[Group], cases: Iterable[Seen], follows: Callable[[Seen, Group], bool]) -> list[Seen]:
    """Offers each case to the group that failed in its cell, on its model, or on Llama."""
    roots = {root: group for group in reversed(groups) for root in group.roots}
    by_cell = {root.id.cell: group for root, group in roots.items()}
    by_model = {root.id.model: group for root, group in roots.items()}
    common = [group for group in groups if any(root.id.model == "llama" for root in group.roots)]
    left = []
    for each in (each for each in cases if each not in roots):
        own = (by_cell.get(each.id.cell), by_model.get(each.id.model), *common)
        if group := next((group for group in own if group and _may_reach(group, each) and follows(each, group)), None):
            group.followers.append(each)
        else:
            left.append(each)
    return left


def _may_reach(group: Group, each: Seen) -> bool:
    """A fault of compiled code does not reach eager."""
    return each.id.mode != "eager" or group.is_in_eager


def _by_models(wrong: Sequence[Seen], judged: Sequence[Seen], setting: Setting) -> list[Group]:
    """As few marks as cover the models that fail. Those that fail in eager do not have a fault of compilation."""
    of_model: defaultdict[str, list[Seen]] = defaultdict(list)
    for each in wrong:
        of_model[each.id.model].append(each)
    in_eager = {model for model, own in of_model.items() if any(each.id.mode == "eager" for each in own)}
    groups = []
    for models in (in_eager, of_model.keys() - in_eager):
        modes = {each.id.mode for model in models for each in of_model[model]}
        tried = {each.id.model for each in judged if each.id.mode in modes}
        sizes = {model: max(each.excess for each in of_model[model]) for model in models}
        subtle = {model for model in models if 0 < sizes[model] < SUBTLE}
        usual = statistics.median(sizes.values()) if len(sizes) > 3 else 0
        far = {model for model in models if 0 < usual < FAR_OFF and sizes[model] > FAR_OFF * usual}
        for part in (*_covers(models - far, tried, subtle, setting), *_covers(far, tried, set(), setting)):
            groups.append(Group([each for model in sorted(part) for each in of_model[model]]))
    return groups


def _covers(failing: set[str], tried: set[str], subtle: set[str], setting: Setting) -> list[set[str]]:
    if not failing or "llama" in failing or len(failing) > max(2, OF_ALL_MODELS * len(tried)):
        # Llama has nothing that the others lack.
        return [failing] if failing else []
    having: defaultdict[str, set[str]] = defaultdict(set)
    for model in tried:
        for mark in setting.marks[model]:
            having[mark].add(model)
    sets = [having[mark] for mark in sorted(having) if _fits(having[mark], failing, subtle)]
    parts, left = [], {*failing}
    while len(best := max((each & left for each in sets), key=len, default=set())) > 1:
        parts.append(best)
        left -= best
    return [*parts, *filter(None, [left & subtle]), *({model} for model in sorted(left - subtle))]


def _fits(having: set[str], failing: set[str], subtle: set[str]) -> bool:
    return having <= failing or (having & failing <= subtle and len(having & failing) >= OF_A_MARK * len(having))


def _by_settings(wrong: Sequence[Seen]) -> list[Group]:
    groups = _by_commonest([each for each in wrong if each.fields], lambda each: each.fields)
    # A setting that fails only in a busy batch may be one of many that are mixed up there.
    in_churn = [group for group in groups if all(root.id.family != "sampling" for root in group.roots)]
    mixed_up = in_churn if len(in_churn) > MOST_BY_CHANCE else []
    groups = [group for group in groups if group not in mixed_up]
    # Some checks judge all their requests together, and do not say which were wrong.
    sampled = next((group for group in groups if any("temperature" in root.fields for root in group.roots)), None)
    others = [root for group in mixed_up for root in group.roots]
    for each in (each for each in wrong if not each.fields):
        (sampled.roots if sampled and not each.case.get("wrong_requests") else others).append(each)
    if not others:
        return groups
    # Where requests are wrong whatever they set, a lone case's setting is chance.
    lone = [group for group in groups if len(group.roots) == 1 and group in in_churn]
    return [*(group for group in groups if group not in lone), Group([*others, *(group.roots[0] for group in lone)])]


def _stem(each: Seen) -> str:
    return each.id.requirement.removesuffix("-logprobs").removesuffix("-tokens")


def _by_commonest(cases: Sequence[Seen], names_of: Callable[[Seen], set[str]]) -> list[Group]:
    """Again and again, the name that most of the remaining cases have takes them."""
    groups, left = [], {each: names_of(each) for each in cases}
    while left:
        [(name, _)] = Counter(name for names in left.values() for name in sorted(names)).most_common(1)
        groups.append(Group([each for each, names in left.items() if name in names]))
        left = {each: names for each, names in left.items() if name not in names}
    return groups


def _with_operators(groups: list[Group], operators: Sequence[Group], setting: Setting) -> list[Group]:
    """An operator that is wrong at real shapes only is a cause of its own."""
    apart = []
    for wrong in operators:
        shares = {
            each: (each.case.get("measurements") or {}).get("share of calls that are wrong", 0) for each in wrong.roots
        }
        worst = max(shares, key=shares.__getitem__)
        explained = (group for group in groups if not group.operator and _runs(worst, group, setting))
        # Attention is fed through the engine's own runner, at lengths that tiny models have too.
        is_broad = shares[worst] >= BROADLY or "attention" in worst.id.requirement
        if is_broad and (group := next(explained, None)):
            group.operator = worst
            group.followers += wrong.roots
        else:
            wrong.operator = worst
            apart.append(wrong)
    return [*groups, *apart]


def _runs(operator: Seen, group: Group, setting: Setting) -> bool:
    """Any layer can fail plain parity, and only attention can tell one batch or cache from another."""
    if operator.id.requirement == "kernel.lora":
        return all("lora" in root.features for root in group.roots)
    layers = {LAYER + name for name in operator.case.get("culprits") or ()}
    roots = (root for root in group.roots if root.excess > 1 and layers & setting.marks[root.id.model])
    return any(is_plain(root) or (LAYER + "Attention" in layers and not root.features) for root in roots)
