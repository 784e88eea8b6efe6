"""Builds seeded requests that keep within what the backend allows."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from vllm_conformance.backends import Backend
from vllm_conformance.backends.declaration import CAPABILITIES
from vllm_conformance.core import evidence
from vllm_conformance.core.errors import UsageError
from vllm_conformance.core.facts import REFUSABLE, EngineFacts
from vllm_conformance.core.spelling import require_known
from vllm_conformance.core.traffic import LOGPROBS, Request
from vllm_conformance.models.checkpoint import Checkpoint

# Each sampling rule is checked both ways, as some backends change sampler when logprobs are asked for.
FORMS = ("logprobs", "tokens")
# No prompt holds the first ids or the last one, so that a penalty on them can only come from padding.
FIRST_PROMPT_TOKEN = 3
RELEASE_SCALE = 4
MOST_REACH = 2**13 + 256


class Recipient(Protocol):
    """The engine that a workload is cut to fit."""

    backend: Backend

    @property
    def checkpoint(self) -> Checkpoint: ...
    @property
    def facts(self) -> EngineFacts: ...
    @property
    def length(self) -> int: ...
    @property
    def chosen(self) -> Mapping[str, Any]: ...
    @property
    def warmed_logprobs(self) -> Mapping[str, int]: ...


class Workloads:
    """The same seed and family give the same requests, whichever cases ran before."""

    def __init__(self, engine: Recipient, seed: int, family: str, profile: str) -> None:
        self._engine, self._origin = engine, (seed, family, profile)
        self._limits = engine.backend.limits
        self.random = np.random.default_rng([seed, zlib.crc32(family.encode())])
        # How many times larger than usual a sample should be.
        self.scale = RELEASE_SCALE if profile == "release" else 1

    def anew(self, engine: Recipient) -> Workloads:
        """From the first draw again, cut to fit that engine."""
        return Workloads(engine, *self._origin)

    @property
    def vocabulary(self) -> int:
        return self._engine.checkpoint.vocabulary

    @property
    def longest(self) -> int:
        return self._engine.length

    @property
    def reach(self) -> int:
        """The longest sequence of the checks outside `context`, which alone goes on to the engine's limit."""
        return min(self._engine.length, MOST_REACH)

    def takes(self, field: str) -> bool:
        """Whether the engine takes this field of a request."""
        return field not in self._engine.facts.refused_fields

    @property
    def _most_logprobs(self) -> int:
        chosen = self._engine.chosen.get("max_logprobs", -1)
        return int(min(LOGPROBS, self._limits.max_logprobs, chosen if chosen >= 0 else LOGPROBS))

    def tokens(self, count: int) -> tuple[int, ...]:
        return tuple(self.random.integers(FIRST_PROMPT_TOKEN, self.vocabulary - 1, count).tolist())

    def between(self, low: int, high: int) -> int:
        return int(self.random.integers(low, high + 1))

    def request(self, prompt_length: int, max_tokens: int, **settings: Any) -> Request:
        return Request(self.tokens(prompt_length), max_tokens, **settings)

    def allows(self, capability: str) -> bool:
        require_known("capability", [capability], CAPABILITIES)
        return capability not in self._limits.lacks and not (
            capability in REFUSABLE and capability in self._engine.facts.refused
        )

    def logprobs(self, form: str = "logprobs", prompt: bool = False) -> dict[str, Any]:
        """The settings that ask for logprobs in this form, as far as the backend has them."""
        if form == "tokens":
            return {}
        count = self._most_logprobs
        evidence.note(f"top {count} logprobs")
        if prompt and not self.allows("prompt-logprobs"):
            evidence.note("no prompt logprobs on this backend")
            prompt = False
        return {"logprobs": count, "prompt_logprobs": count if prompt else None}

    def within_warmup(self, request: Request) -> Request:
        """The request with as many logprobs as vLLM's warmup asks for, as a kernel is specialised on their number."""
        counts: dict[str, Any] = {
            name: min(count, self._most_logprobs)
            for name, count in self._engine.warmed_logprobs.items()
            if getattr(request, name) and not (name == "logprobs" and request.logprob_token_ids)
        }
        return replace(request, **counts)

    def require_fit(self, requests: Sequence[Request]) -> None:
        """vLLM rightly refuses a request that does not fit, and that must not count as its crash."""
        most_logprobs, room = self._most_logprobs, self._engine.facts.max_length
        for row, request in enumerate(requests):
            if (token := max(request.token_ids())) >= self.vocabulary:
                raise UsageError(f"request {row} names token {token}, and the vocabulary has {self.vocabulary} tokens")
            if (length := len(request.prompt) + request.max_tokens) > room:
                raise UsageError(f"request {row} can grow to {length} tokens, and the engine takes {room}")
            if (count := max(request.logprobs or 0, request.prompt_logprobs or 0)) > most_logprobs:
                raise UsageError(f"request {row} asks for {count} logprobs, and the engine gives {most_logprobs}")

    def watched_batches(self, **settings: Any) -> list[list[Request]]:
        """From one row to as many as the engine takes, and a prompt in two chunks."""
        facts = self._engine.facts
        # A user may ask for more rows than for graphs, and vLLM then rightly runs the largest batches without one.
        most = max(facts.capture_sizes) if facts.capture_sizes and self._engine.chosen else facts.max_sequences
        sizes = (min(size, most) for size in (1, 3, 20, facts.max_sequences))
        batches = [[self.request(2, 6, **settings) for _ in range(size)] for size in sizes]
        return [*batches, [self.request(min(250, facts.max_length - 6), 6, **settings)]]

    def steps_to_fill(self, lengths: Sequence[int]) -> int:
        """An output length with which the first of these prompts still decodes when the last has had its turn."""
        chunk, waiting, steps = self._engine.facts.prefill_chunk or sum(lengths), list(lengths), 0
        while waiting:
            # Rows that decode take their share of each step first.
            room, steps = max(1, chunk - (len(lengths) - len(waiting))), steps + 1
            while waiting and waiting[0] <= room:
                room -= waiting.pop(0)
            waiting[:1] = [length - room for length in waiting[:1]]
        return steps + 3

    def edges(self) -> dict[str, int]:
        """The lengths at which a sequence enters a new block, outgrows the window, or needs a second chunk."""
        facts, window = self._engine.facts, self._engine.checkpoint.window
        edges = {"block": facts.block_size, "window": window, "prefill chunk": facts.prefill_chunk}
        return {name: length for name, length in edges.items() if length}
