"""Where a completion must end, and what its text must be, given its own tokens."""

from __future__ import annotations

import codecs
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from vllm_conformance.core.traffic import Completion
from vllm_conformance.models.vocabulary import Vocabulary


@dataclass(frozen=True)
class Ending:
    length: int
    finish_reason: str
    # The stop string or the stop token; None for the end-of-sequence token.
    stop_reason: str | int | None
    # The tokens that the text is made of, and the length that a stop string cuts it to.
    spoken: tuple[int, ...]
    cut: int | None = None


def due_ending(
    completion: Completion, options: Mapping[str, Any], vocabulary: Vocabulary, eos: Sequence[int]
) -> Ending:
    request, tokens = completion.request, completion.tokens
    keeps_stop, skips = options.get("include_stop_str_in_output", False), options.get("skip_special_tokens", True)
    stops = options.get("stop") or [vocabulary.text(each) for each in request.stop]
    for length in range(request.min_tokens + 1, min(len(tokens), request.max_tokens) + 1):
        token = tokens[length - 1]
        ends = token in eos and not request.ignore_eos
        if ends or token in request.stop_token_ids:
            reason = None if ends and token == vocabulary.eos else token
            return Ending(length, "stop", reason, tokens[: length if keeps_stop else length - 1])
        before, text = (vocabulary.text(tokens[:end], skips).rstrip("\ufffd") for end in (length - 1, length))
        found = [(at, stop) for stop in stops if (at := text.find(stop, max(0, len(before) - len(stop) + 1))) >= 0]
        if found:
            at, stop = min(found, key=lambda each: each[0] + len(each[1]))
            return Ending(length, "stop", stop, tokens[:length], at + len(stop) if keeps_stop else at)
    return Ending(request.max_tokens, "length", None, tokens)


def is_text_of(text: str, tokens: Sequence[int], vocabulary: Vocabulary, skip_specials: bool = True) -> bool:
    """A character that is still incomplete may be left out. Decoders differ on bytes that are no UTF-8 at all."""
    whole = len(tokens)
    while whole and vocabulary.text(tokens[:whole], skip_specials).endswith("\ufffd"):
        whole -= 1
    accepted = {vocabulary.text(tokens[:end], skip_specials) for end in (whole, len(tokens))}
    runs = list(_runs(tokens, vocabulary, skip_specials))
    accepted.add("".join("\ufffd" * length if spoilt else said for said, length, spoilt in runs))
    try:
        accepted.add(codecs.getincrementaldecoder("utf-8")().decode(vocabulary.raw(tokens, skip_specials)))
    except UnicodeDecodeError:
        return _letters(text) in map(_letters, accepted) or _has_letters_of(text, runs)
    return text in accepted


def _runs(tokens: Sequence[int], vocabulary: Vocabulary, skip_specials: bool) -> Iterator[tuple[str, int, bool]]:
    """Each run's text and length, and whether it is spoilt: one bad byte makes a whole run of fallback unreadable."""
    spoken = (token for token in tokens if not (skip_specials and token in vocabulary.specials))
    for falls_back, group in groupby(spoken, vocabulary.fallback.__contains__):
        run = list(group)
        said = vocabulary.text(run, skip_specials)
        yield said, len(run), falls_back and "\ufffd" in said


def _has_letters_of(text: str, runs: Sequence[tuple[str, int, bool]]) -> bool:
    """A stream may have given out some letters of a run before it was spoilt."""
    letters, reached = _letters(text), {0}
    for said, _, spoilt in runs:
        for letter in _letters(said):
            reached = {at + 1 for at in reached if letters[at : at + 1] == letter} | (reached if spoilt else set())
    return len(letters) in reached


def _letters(text: str) -> str:
    return "".join(letter for letter in text if letter.isascii() and letter.isalnum())
