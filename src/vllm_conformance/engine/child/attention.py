"""Holds what a fed attention layer gave to fp64."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from vllm_conformance.engine.child.samples import Rounding, Sample
from vllm_conformance.internals.attention_feed import AttentionFeed


def samples_of(feed: AttentionFeed) -> Iterator[Sample]:
    shape = f"{feed.heads} heads of size {feed.head_size}, {feed.key_heads} KV heads"
    for (kind, request), made in feed.made.items():
        call = {"requests": feed.requests, "request": request, "positions": list(made), "inputs": feed.given[request]}
        yield Sample(
            f"{kind} steps of {shape}, a {feed.requests[request][1]}-token prompt",
            feed.layer,
            [torch.stack(list(made.values()))],
            partial(_attended, feed.given[request], torch.tensor(list(made))),
            call,
        )


def _attended(given: Sequence[Any], positions: Any, kept: Rounding) -> list[Any]:
    queries, keys, values = given
    grouped = queries[positions].double().unflatten(1, (keys.shape[1], -1))
    scores = kept(torch.einsum("pkgd,tkd->kgpt", grouped, keys.double()) / keys.shape[2] ** 0.5)
    shares = kept(scores.masked_fill(torch.arange(len(keys)) > positions[:, None], -torch.inf).softmax(-1))
    return [kept(torch.einsum("kgpt,tkd->pkgd", shares, values.double()).flatten(1, 2))]
