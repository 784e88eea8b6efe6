"""Requests at the engine's limits, and requests whose fields contradict each other."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vllm_conformance.core.facts import EngineFacts
from vllm_conformance.core.traffic import Constraint, Edge, Request
from vllm_conformance.core.unsupported import Reason, ruled_out
from vllm_conformance.models.vocabulary import Vocabulary
from vllm_conformance.workloads.builder import Workloads


def within(what: str, request: Request) -> Edge:
    return Edge(what, replace(request, may_be_refused=True), request, must_be_served=True)


def beyond(what: str, request: Request, meant: Request | None = None) -> Edge:
    return Edge(what, replace(request, may_be_refused=True), meant)


def of_length(workloads: Workloads, facts: EngineFacts) -> Iterator[Edge]:
    limit, usable = facts.max_length, workloads.longest
    if limit > workloads.reach + 128:
        raise ruled_out(Reason.SIZE, f"a limit that is quick to reach: it takes {limit} tokens")
    yield within("an output that ends one short of the limit", workloads.request(usable - 12, 11))
    yield within("an output that ends at the limit", workloads.request(usable - 12, 12))
    yield within("a prompt that leaves room for one token", workloads.request(usable - 1, 1))
    fits = workloads.request(limit - 12, 12)
    yield beyond("an output that would end one past the limit", replace(fits, max_tokens=13), fits)
    yield beyond("min_tokens past the limit", replace(fits, max_tokens=40, min_tokens=40), replace(fits, min_tokens=12))
    yield beyond("a prompt as long as the limit", workloads.request(limit, 1))
    yield beyond("a prompt past the limit", workloads.request(limit + 1, 1))


def of_vocabulary(workloads: Workloads, facts: EngineFacts) -> Iterator[Edge]:
    """An id far outside is refused by any check. The first one outside finds a check that is off by one."""
    size, plain = workloads.vocabulary, workloads.request(5, 6, **workloads.logprobs())

    def naming(token: int) -> dict[str, dict[str, Any]]:
        fields: dict[str, Any] = {"prompt": (*plain.prompt, token), "stop_token_ids": (token,)}
        fields |= {"logit_bias": {token: 30.0}} if workloads.takes("logit_bias") else {}
        fields |= {"allowed_token_ids": (3, token)} if workloads.allows("allowed-token-ids") else {}
        return {name: {name: value} for name, value in fields.items()}

    for name, field in naming(size - 1).items():
        yield within(f"the last token in {name}", replace(plain, **field))
    for name, field in naming(size).items():
        meant = {
            "stop_token_ids": plain,
            "logit_bias": plain,
            "allowed_token_ids": replace(plain, allowed_token_ids=(3,)),
        }
        yield beyond(f"the first id past the vocabulary in {name}", replace(plain, **field), meant.get(name))
    for top_k in (size - 1, size):
        yield within(f"top_k={top_k}", replace(plain, temperature=1.0, top_k=top_k))
    every = replace(plain, temperature=1.0)
    yield beyond("top_k past the vocabulary", replace(every, top_k=size + 1), every)


def of_settings(workloads: Workloads, facts: EngineFacts) -> Iterator[Edge]:
    plain = workloads.request(5, 6, **workloads.logprobs())
    hot, most = replace(plain, temperature=1.0), plain.logprobs or 0
    yield beyond("one logprob too many", more := replace(plain, logprobs=most + 1), more)
    yield within("min_tokens equal to max_tokens", replace(plain, min_tokens=6))
    yield beyond("min_tokens above max_tokens", replace(plain, min_tokens=7), replace(plain, min_tokens=6))
    yield within("a tiny top_p", replace(hot, top_p=1e-6))
    yield within("top_k=1", replace(hot, top_k=1))
    yield within("the largest penalties", replace(plain, presence_penalty=2.0, frequency_penalty=-2.0))
    yield within("more samples than rows", replace(hot, max_tokens=2, n=min(facts.max_sequences + 1, 100)))
    if workloads.takes("min_p"):
        yield within("min_p=1", replace(hot, min_p=1.0))


def in_conflict(workloads: Workloads, vocabulary: Vocabulary, eos: int) -> dict[str, Edge]:
    """Where nothing is left to choose, min_tokens may give way. A mask, a ban or a constraint may not."""
    plain, [token] = workloads.request(5, 12, ignore_eos=False), workloads.tokens(1)
    only, stops = replace(plain, allowed_token_ids=(token,)), replace(plain, allowed_token_ids=(eos,))
    stopping = replace(only, stop_token_ids=(token,))
    edges = {
        "stop": beyond("the only allowed token stops it before min_tokens", replace(stopping, min_tokens=4), stopping),
        "eos": beyond("only the end is allowed, before min_tokens", replace(stops, min_tokens=4), stops),
    }
    if not vocabulary.spells_any_text:
        return edges | {"ban": beyond("the only allowed token is a bad word", replace(only, bad_words=((token,),)))}
    short, [other] = replace(plain, structured_outputs=Constraint.regex("ab")), vocabulary.spelling("z")
    return edges | {
        "short-constraint": beyond("the constraint ends before min_tokens", replace(short, min_tokens=8), short),
        "masked-constraint": beyond("no allowed token fits the constraint", replace(short, allowed_token_ids=(other,))),
    }
