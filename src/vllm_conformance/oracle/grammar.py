"""Which tokens a constraint allows, judged by `regex` and `jsonschema` and never by vLLM's own grammar engines."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import jsonschema
import numpy as np
import regex

from vllm_conformance.core.traffic import Completion, Constraint
from vllm_conformance.models.vocabulary import Vocabulary
from vllm_conformance.oracle.support import Mask


@dataclass(frozen=True)
class Masks:
    """A row an output position. Engines may differ, in JSON's white space for one, so these two need not be equal."""

    # The tokens that every engine must allow, and those that an engine may allow.
    sure: Mask
    possible: Mask


def allowed(completion: Completion, vocabulary: Vocabulary, eos: Sequence[int]) -> Masks:
    constraint, tokens = completion.request.structured_outputs, completion.tokens
    assert constraint
    stops = [*eos, *completion.request.stop_token_ids]
    sure = np.zeros((len(tokens), len(vocabulary.pieces)), bool)
    possible = np.ones_like(sure)
    for position, token in enumerate(tokens):
        written = vocabulary.raw(tokens[:position], skip_specials=False)
        viable = list(_viable(constraint.pattern, written, vocabulary))
        whole = bool(regex.fullmatch(constraint.pattern.encode(), written))
        # Where only one byte can follow, an engine may insist on the tokenizer's own spelling.
        if whole or len({vocabulary.pieces[each][0] for each in viable}) > 1:
            sure[position, viable] = True
        if constraint.kind != "json":
            possible[position] = False
            possible[position, viable] = True
        sure[position, stops] = False
        possible[position, stops] = not breach(constraint, written)
        if vocabulary.eos in eos:
            sure[position, vocabulary.eos] = whole
        if token in stops:  # With ignore_eos, what follows is free.
            break
    return Masks(sure, possible)


def breach(constraint: Constraint, written: bytes) -> str | None:
    """Why a finished output does not satisfy its constraint."""
    if constraint.kind != "json":
        return None if regex.fullmatch(constraint.pattern.encode(), written) else "it does not match"
    try:
        document = json.loads(written.decode())
    except ValueError as error:
        return f"it is not JSON: {error}"
    validator = jsonschema.Draft202012Validator(json.loads(constraint.given), format_checker=jsonschema.FormatChecker())
    return next((str(error.message) for error in validator.iter_errors(document)), None)


@lru_cache(maxsize=4096)
def _viable(pattern: str, written: bytes, vocabulary: Vocabulary) -> tuple[int, ...]:
    compiled = regex.compile(pattern.encode())
    return tuple(
        token
        for first, tokens in vocabulary.by_first_byte.items()
        if compiled.fullmatch(written + first, partial=True)
        for token in tokens
        if compiled.fullmatch(written + vocabulary.pieces[token], partial=True)
    )
