"""Shrinks the traffic that shows a fault: its batches, their requests, and each one's lengths and settings."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from typing import Any

from vllm_conformance.core.errors import Nonconformance, SuiteError, Unsupported
from vllm_conformance.core.subsets import smallest
from vllm_conformance.core.traffic import Request
from vllm_conformance.diagnosis.trials import Attempt, Bench, Failed

# Attempts are runs of the engine. After a crash, or where the fault needs what came before, they are boots too.
MOST_RUNS, MOST_BOOTS = 70, 16
# vLLM refuses the others of a group without the first.
GO_TOGETHER = {"temperature": ("n", "top_k", "top_p", "min_p", "seed"), "logprobs": ("logprob_token_ids",)}


class Shrinker:
    def __init__(self, bench: Bench, attempt: Attempt, failed: Failed) -> None:
        self._bench, self._original = bench, failed
        self.attempt, self.failed = attempt, failed
        self._runs, self._last_boot = MOST_RUNS, bench.pool.boots + MOST_BOOTS
        self._fresh = True

    def shrink(self) -> None:
        whole = self.attempt
        if not whole.batches:
            return
        if len(whole.batches) > 1 and not self._keeps(replace(whole, batches=whole.batches[-1:])):
            smallest(whole.batches[:-1], lambda rest: self._keeps(replace(whole, batches=(*rest, whole.batches[-1]))))
        sure = self.attempt, self.failed
        # A fault that needs no earlier batch is looked for on the engine that is up, and confirmed on a new one.
        self._fresh = len(self.attempt.batches) > 1
        for batch in reversed(range(len(self.attempt.batches))):
            self._shrink_batch(batch)
        if isinstance(self.failed.failure, Nonconformance) and not self._fresh:
            self._fresh, self._runs, self._last_boot = True, 1, self._bench.pool.boots + 1
            if not self._keeps(self.attempt):
                self.attempt, self.failed = sure

    def _shrink_batch(self, batch: int) -> None:
        start = self.attempt
        smallest(
            start.batches[batch].requests, lambda rest: bool(rest) and self._keeps(start.with_requests(batch, rest))
        )
        count = len(self.attempt.batches[batch].requests)
        # Of many requests, the number is what matters, so they are changed together.
        for rows in [{row} for row in range(count)] if count <= 3 else [set(range(count))]:
            for change in _changes():
                while self._changed(batch, rows, change):
                    pass

    def _changed(self, batch: int, rows: set[int], change: Callable[[Any], Any]) -> bool:
        requests = self.attempt.batches[batch].requests
        changed = [change(each) if row in rows else each for row, each in enumerate(requests)]
        return changed != requests and self._keeps(self.attempt.with_requests(batch, changed))

    def _keeps(self, attempt: Attempt) -> bool:
        self._runs -= 1
        if self._runs >= 0 and self._bench.pool.boots < self._last_boot:
            with contextlib.suppress(Unsupported, SuiteError):
                if (failed := self._bench.failure(attempt, self._fresh)) and failed.is_like(self._original):
                    self.attempt, self.failed = attempt, failed
                    return True
        return False


def _changes() -> Iterator[Callable[[Any], Any]]:
    for share in (2, 8):
        yield lambda request, share=share: _shorter_output(request, share)  # type: ignore[misc]
        yield lambda request, share=share: _shorter_prompt(request, share)  # type: ignore[misc]
    # Logprobs go last, as they are what shows a small error.
    for field in sorted(fields(Request)[2:], key=lambda field: field.name.endswith("logprobs")):
        if field.name != "images":
            yield lambda request, name=field.name: _without(request, name)  # type: ignore[misc]


def _shorter_output(request: Any, share: int) -> Any:
    if not isinstance(request, Request):
        return request
    count = max(1, request.min_tokens, request.max_tokens - max(1, request.max_tokens // share))
    return replace(request, max_tokens=count)


def _shorter_prompt(request: Any, share: int) -> Any:
    if any(getattr(request, name, None) for name in ("images", "embeddings", "second_segment")):
        return request
    return replace(request, prompt=request.prompt[: max(1, len(request.prompt) - max(1, len(request.prompt) // share))])


def _without(request: Any, name: str) -> Any:
    if not isinstance(request, Request):
        return request
    plain = Request((), 1)
    return replace(request, **{each: getattr(plain, each) for each in (name, *GO_TOGETHER.get(name, ()))})
