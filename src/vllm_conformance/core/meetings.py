"""The names of what meets in a combination, and the line that says which of them a failure needs."""

from __future__ import annotations

import re
from collections.abc import Iterable

# The costliest to boot come first, as a search for the smallest failing set drops them in this order.
FEATURES = (
    *("ep", "tp2", "pp2", "draft", "eagle", "ngram", "connector", "lora", "fp8-kv-cache", "reused-blocks"),
    *("prompt-embeddings", "xgrammar"),
)
# These act only beside a temperature.
OF_SAMPLING = ("top-k", "top-p", "min-p", "seed", "n")
FIELDS = (
    *("temperature", *OF_SAMPLING, "repetition-penalty", "presence-penalty", "frequency-penalty", "logit-bias"),
    *("allowed-token-ids", "stop-token-ids", "min-tokens", "bad-words", "stop", "prompt-logprobs", "logprob-token-ids"),
    "aborts",
)
SHARED = "shared-prefixes"
KINDS = (*FIELDS, "logprobs", "one-token-prompts", "long-prompts", SHARED, "images", "full-adapter-slots", "crowd")
# Two things that are judged beside the output. Like a kind of traffic, each can be left out.
COMPILE_PROBES, MODE_PROOF = "compile-probes", "mode-proof"
PARTS = (*FEATURES, *KINDS, COMPILE_PROBES, MODE_PROOF)

_NOTHING = "a plain engine"
_HEADLINE = re.compile(r"The smallest set that fails is: (.+)\.")


def spelt(parts: Iterable[str]) -> str:
    return " + ".join(sorted(parts))


def headline(parts: Iterable[str]) -> str:
    return f"The smallest set that fails is: {spelt(parts) or _NOTHING}."


def trigger_in(line: str) -> frozenset[str] | None:
    found = _HEADLINE.fullmatch(line)
    return frozenset(found[1].split(" + ")) - {_NOTHING} if found else None
