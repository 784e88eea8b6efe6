"""Gives a serving model's attention seeded queries, keys and values, and keeps what comes out.

So the backend's own runner lays out the paged cache and the batch, whatever form those take.
An export carries this file, so it imports nothing of the suite.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

Around = Callable[..., Any]
# Every request is made to say this token, which no prompt has, so a decoding row is told by its position alone.
SAID = 1
QUERY_GAIN = 2.0


class AttentionFeed:
    def __init__(
        self, model: Any, requests: Sequence[tuple[int, int, int]], tap: Callable[[Any, Around], None]
    ) -> None:
        """A request is the token that its prompt repeats, and the lengths of prompt and output."""
        self.requests = requests
        self.layer = layer = next(
            each for each in model.modules() if hasattr(each, "impl") and hasattr(each, "head_size")
        )
        self.heads, self.key_heads, self.head_size = layer.num_heads, layer.num_kv_heads, layer.head_size
        self.dtype, random = next(model.parameters()).dtype, torch.Generator().manual_seed(0)
        self.given = [
            [
                (gain * torch.randn(prompt + output, heads, self.head_size, generator=random)).to(self.dtype)
                for gain, heads in ((QUERY_GAIN, self.heads), (1, self.key_heads), (1, self.key_heads))
            ]
            for _, prompt, output in requests
        ]
        self._rows: list[tuple[int, int, int]] = []
        # By kind of step and request: each position's output.
        self.made: dict[tuple[str, int], dict[int, Any]] = {}
        tap(model, self._step)
        tap(layer, self._attend)
        tap(model.logits_processor, _dictate)

    def _step(self, forward: Around, *args: Any, **kwargs: Any) -> Any:
        rows = enumerate(zip(*(kwargs[name].flatten().tolist() for name in ("input_ids", "positions")), strict=True))
        self._rows = [
            (row, request, position)
            for row, (token, position) in rows
            for request, (own, prompt, output) in enumerate(self.requests)
            if (token == own and position < prompt) or (token == SAID and prompt <= position < prompt + output)
        ]
        return forward(*args, **kwargs)

    def _attend(self, forward: Around, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        fed = []
        for part, tensor in enumerate((query, key, value)):
            rows = torch.zeros(tensor.numel() // self.given[0][part][0].numel(), *self.given[0][part].shape[1:])
            for row, request, position in self._rows:
                rows[row] = self.given[request][part][position]
            fed.append(rows.view(tensor.shape).to(tensor))
        output = forward(*fed, *args, **kwargs)
        self._keep(output)
        return output

    def _keep(self, output: Any) -> None:
        decoding = {position >= self.requests[request][1] for _, request, position in self._rows}
        kind = "mixed" if len(decoding) > 1 else "decode" if any(decoding) else "prefill"
        rows = output.to("cpu", copy=True).reshape(-1, self.heads, self.head_size)
        for row, request, position in self._rows:
            self.made.setdefault((kind, request), {})[position] = rows[row]


def _dictate(forward: Around, *args: Any, **kwargs: Any) -> Any:
    if (logits := forward(*args, **kwargs)) is not None:
        logits[..., SAID] = 1000
    return logits
