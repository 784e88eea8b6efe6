"""Gives a serving model's attention seeded queries, keys and values, and holds what comes out to fp64.

So the backend's own runner lays out the paged cache and the batch, whatever form those take.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from vllm_conformance.core.facts import Sampled
from vllm_conformance.engine.child.samples import Rounding, Sample, measured
from vllm_conformance.engine.child.taps import Around, Taps
from vllm_conformance.internals import ranks

# Every request is made to say this token, which no prompt has, so a decoding row is told by its position alone.
SAID = 1
QUERY_GAIN = 2.0


class AttentionFeed:
    def __init__(self, model: Any, requests: Sequence[tuple[int, int, int]]) -> None:
        self._requests = requests
        self._layer = layer = ranks.first_attention(model)
        self._heads, self._key_heads, self._head_size = ranks.attention_shape(layer)
        self._dtype, random = next(model.parameters()).dtype, torch.Generator().manual_seed(0)
        self._given = [
            [
                (gain * torch.randn(prompt + output, heads, self._head_size, generator=random)).to(self._dtype)
                for gain, heads in ((QUERY_GAIN, self._heads), (1, self._key_heads), (1, self._key_heads))
            ]
            for _, prompt, output in requests
        ]
        self._rows: list[tuple[int, int, int]] = []
        # By kind of step and request: each position's output.
        self._made: dict[tuple[str, int], dict[int, Any]] = {}
        self._taps = Taps()
        self._taps.add(model, self._step)
        self._taps.add(layer, self._attend)
        self._taps.add(ranks.logits_layer(model), _dictate)

    def _step(self, forward: Around, *args: Any, **kwargs: Any) -> Any:
        rows = enumerate(zip(*(each.flatten().tolist() for each in ranks.step_inputs(kwargs).values()), strict=True))
        self._rows = [
            (row, request, position)
            for row, (token, position) in rows
            for request, (own, prompt, output) in enumerate(self._requests)
            if (token == own and position < prompt) or (token == SAID and prompt <= position < prompt + output)
        ]
        return forward(*args, **kwargs)

    def _attend(self, forward: Around, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        fed = []
        for part, tensor in enumerate((query, key, value)):
            rows = torch.zeros(tensor.numel() // self._given[0][part][0].numel(), *self._given[0][part].shape[1:])
            for row, request, position in self._rows:
                rows[row] = self._given[request][part][position]
            fed.append(rows.view(tensor.shape).to(tensor))
        output = forward(*fed, *args, **kwargs)
        self._keep(output)
        return output

    def _keep(self, output: Any) -> None:
        decoding = {position >= self._requests[request][1] for _, request, position in self._rows}
        kind = "mixed" if len(decoding) > 1 else "decode" if any(decoding) else "prefill"
        rows = output.to("cpu", copy=True).reshape(-1, self._heads, self._head_size)
        for row, request, position in self._rows:
            self._made.setdefault((kind, request), {})[position] = rows[row]

    def judged(self) -> list[Sampled]:
        self._taps.remove()
        layer, samples = self._layer, []
        for (kind, request), made in self._made.items():
            what = (
                f"{kind} steps of {self._heads} heads of size {self._head_size}, {self._key_heads} KV heads, "
                f"a {self._requests[request][1]}-token prompt"
            )
            formula = partial(_attended, self._given[request], torch.tensor(list(made)))
            sample = Sample(what, ranks.operator_of(layer), [torch.stack(list(made.values()))], formula)
            samples.append(measured(sample, self._dtype))
        return samples


def _dictate(forward: Around, *args: Any, **kwargs: Any) -> Any:
    if (logits := forward(*args, **kwargs)) is not None:
        logits[..., SAID] = 1000
    return logits


def _attended(given: Sequence[Any], positions: Any, kept: Rounding) -> list[Any]:
    queries, keys, values = given
    grouped = queries[positions].double().unflatten(1, (keys.shape[1], -1))
    scores = kept(torch.einsum("pkgd,tkd->kgpt", grouped, keys.double()) / keys.shape[2] ** 0.5)
    shares = kept(scores.masked_fill(torch.arange(len(keys)) > positions[:, None], -torch.inf).softmax(-1))
    return [kept(torch.einsum("kgpt,tkd->pkgd", shares, values.double()).flatten(1, 2))]
