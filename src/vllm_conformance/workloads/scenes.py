"""Dictated outputs whose text is hard to get right."""

from __future__ import annotations

from typing import Any

from vllm_conformance.engine.http.calls import Call
from vllm_conformance.workloads.texts import TOP_BIAS, Texts

LETTERS = frozenset(b"abcdefghijklmnopqrst")


def scenes(texts: Texts, route: str) -> list[Call]:
    texts.require_any_text()
    vocabulary = texts.vocabulary
    eos, (opening, third), taken = vocabulary.eos or 0, vocabulary.spelling("xz"), texts.in_every_prompt(route)
    special = min(vocabulary.specials - {eos} - taken, default=eos)
    # A token of two letters, inside which a stop string can end.
    pairs = (piece for piece in vocabulary.ids if len(piece) == len(LETTERS.intersection(piece)) == 2)
    pair = next(piece for piece in pairs if vocabulary.ids[piece] not in taken)
    token, first, second = vocabulary.ids[pair], chr(pair[0]), chr(pair[1])

    def scene(*parts: str | int, stop: list[str] | None = None, **settings: Any) -> Call:
        return texts.dictated(route, *parts, **settings).with_options(**({"stop": stop} if stop else {}))

    plain = [scene("x€y"), scene("é😀"), scene("x€", max_tokens=3), scene("x", max_tokens=1), scene("x", special, "y")]
    stopping = [
        # Most templates hold the last token, so it is kept back by a minimum and not by the penalty.
        texts.call(route, 3, 4, logit_bias={eos: TOP_BIAS, opening: TOP_BIAS / 2}, min_tokens=2, ignore_eos=False),
        scene("xyzw", stop_token_ids=(third,)),
        scene("uvwxyz", stop=["wx"]),
        scene("uvwxyz", stop=["yz"]),
        scene("uvwxyz", stop=["u"]),
        scene("uvwxyz", stop=["vwxq", "zq"]),
        scene("x€y", stop=["€"]),
        scene("x", token, "y", stop=[first]),
        scene("x", token, "y", stop=[second, first]),
        scene("uvwxyz", stop=["v", "y"], min_tokens=3),
        scene("uvwxyz", stop=["vw"], min_tokens=2),
    ]
    kept = [call.with_options(include_stop_str_in_output=True) for call in stopping]
    return [*plain, *stopping, *kept, *(call.with_options(skip_special_tokens=False) for call in (plain[-1], kept[0]))]
