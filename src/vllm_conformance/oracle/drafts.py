"""Judges a drafter by what was accepted. Under greedy decoding, that is each draft that was the next token."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from vllm_conformance.core import evidence
from vllm_conformance.core.traffic import Completion, Floats
from vllm_conformance.oracle.assertions import require
from vllm_conformance.oracle.audit import rms
from vllm_conformance.reference.protocol import Score

# A lead within this many times its own rounding error decides nothing.
LEAD_DOUBT = 8.0
FEWEST_OF_EACH_DRAFT = 10
# A share of the drafts that were judged.
FEW = 0.01


def leads_of(logits: Score, tokens: Sequence[int], drafts: int) -> Score:
    """A draft model reads tokens alone, so a token's lead is the same whichever draft it is."""

    def leads(values: Floats) -> Floats:
        others = values.copy()
        others[np.arange(len(tokens)), tokens] = -np.inf
        return np.repeat((values[np.arange(len(tokens)), tokens] - others.max(axis=1))[:, None], drafts, axis=1)

    return Score(leads(logits.exact), leads(logits.rounded))


def _decisions(completion: Completion, drafts: int) -> Iterator[tuple[int, int, bool]]:
    """Each draft that was put to the model: its output position, its place in its step, and whether it was accepted."""
    position = 0
    for _, of_step in groupby(completion.steps):
        count = len(list(of_step))
        # The first token has no draft, and the last steps may have had no room for theirs.
        if position and position + drafts < len(completion.tokens) - 1:
            yield from ((position + draft, draft, draft < count - 1) for draft in range(min(count, drafts)))
        position += count


def _doubt(leads: Sequence[Score]) -> float:
    return LEAD_DOUBT * float(rms(np.concatenate([(each.rounded - each.exact).ravel() for each in leads])))


def _sure(completions: Sequence[Completion], leads: Sequence[Score]) -> Counter[tuple[int, bool]]:
    """How often the draft in each place was surely right, and surely wrong."""
    doubt = _doubt(leads)
    return Counter(
        (draft, bool(score.exact[position, draft] > 0))
        for completion, score in zip(completions, leads, strict=True)
        for position, draft, _ in _decisions(completion, score.exact.shape[1])
        if abs(score.exact[position, draft]) > doubt
    )


def has_enough_drafts(completions: Sequence[Completion], leads: Sequence[Score]) -> bool:
    sure, drafts = _sure(completions, leads), leads[0].exact.shape[1]
    return all(sure[draft, right] >= FEWEST_OF_EACH_DRAFT for draft in range(drafts) for right in (True, False))


def assert_drafts_right(completions: Sequence[Completion], leads: Sequence[Score]) -> None:
    drafts, doubt, sure = leads[0].exact.shape[1], _doubt(leads), _sure(completions, leads)
    wrong = []
    for completion, score in zip(completions, leads, strict=True):
        for position, draft, accepted in _decisions(completion, drafts):
            lead = float(score.exact[position, draft])
            if (lead > 0) != accepted:
                evidence.measure("draft error / limit", abs(lead) / doubt)
                wrong += [(abs(lead), draft, position, accepted, completion)] if abs(lead) > doubt else []
    evidence.measure("drafts judged", sure.total())
    evidence.measure("last drafts that were surely right", sure[drafts - 1, True])
    if wrong:
        lead, draft, position, accepted, completion = max(wrong, key=lambda each: each[0])
        places = sorted(Counter(each[1] + 1 for each in wrong).items())
        # One wrong slot at the edge of a chunk shows so, and its known failure must not excuse a drafter that is worse.
        longest = max(len(each.request.prompt) for each in completions)
        after_long_prompts = all(len(done.request.prompt) > longest / 2 for *_, done in wrong)
        is_slight = after_long_prompts and len(wrong) < FEW * sure.total()
        require(
            False,
            f"{'A few drafts after long prompts' if is_slight else 'The drafts'} differ from the reference drafter's.",
            f"The drafter is wrong, which costs speed. {len(wrong)} of {sure.total()} drafts differ: "
            f"{', '.join(f'{count} in place {place}' for place, count in places)}.",
            f"Worst: output token {position} of {completion} was{'' if accepted else ' not'} draft {draft + 1}, "
            f"though the reference puts it {lead:.3g} {'below' if accepted else 'above'} the next; "
            f"rounding explains {doubt:.3g}.",
            gap=lead,
        )
    evidence.witness(
        "the drafter was surely right and surely wrong in each place; it was so "
        f"{', '.join(f'{sure[draft, True]} and {sure[draft, False]}' for draft in range(drafts))} times",
        has_enough_drafts(completions, leads),
    )
