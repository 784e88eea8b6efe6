"""The names of what meets in a combination, and the line that says which of them a failure needs."""

from __future__ import annotations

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
ADAPTERS, EMBEDDED, CONSTRAINTS = "adapters", "embedded-prompts", "constraints"
# An engine can have one of these features and be sent no request that uses it.
TRAFFIC_OF = {"lora": ADAPTERS, "prompt-embeddings": EMBEDDED, "xgrammar": CONSTRAINTS, "connector": SHARED}
# A failing set does not spell these out, as their feature stands for them.
IMPLIED = (ADAPTERS, EMBEDDED, CONSTRAINTS)
KINDS = (
    *FIELDS,
    *("logprobs", "one-token-prompts", "long-prompts", SHARED, "images", "full-adapter-slots", "crowd", *IMPLIED),
)
# Those that can be told of one request. Its prefix counts as shared if the engine found it in a cache.
OF_A_REQUEST = (*FIELDS, "logprobs", SHARED, "images", *IMPLIED)
# Two things that are judged beside the output. Like a kind of traffic, each can be left out.
COMPILE_PROBES, MODE_PROOF = "compile-probes", "mode-proof"
PARTS = (*FEATURES, *(kind for kind in KINDS if kind not in IMPLIED), COMPILE_PROBES, MODE_PROOF)
NOTHING = "a plain engine"


def spelt(parts: Iterable[str]) -> str:
    return " + ".join(sorted(parts))


def headline(parts: Iterable[str]) -> str:
    return f"The smallest set that fails is: {spelt(parts) or NOTHING}."
