"""Gets a batch's requests to decode in one step, however the engine's scheduler admits them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from vllm_conformance.core import evidence
from vllm_conformance.core.errors import Nonconformance
from vllm_conformance.core.facts import EngineFacts
from vllm_conformance.core.traffic import Request, Run
from vllm_conformance.core.unsupported import Reason, ruled_out

RETRIES = 3


class Stepped(Protocol):
    @property
    def facts(self) -> EngineFacts: ...
    @property
    def length(self) -> int: ...
    def generate(self, requests: Sequence[Request], *, watch: bool = False) -> Run: ...


def serve_together(engine: Stepped, requests: Sequence[Request], watch: bool = False) -> Run:
    """If early rows end before the last one starts, serve them again with outputs that last until then."""
    rows = min(len(requests), engine.facts.max_sequences)
    run = engine.generate(requests, watch=watch)
    for _ in range(RETRIES):
        if not run.steps or max(run.decode_batch_sizes) >= rows:
            break
        starts = [completion.steps[0] if completion.steps else 0 for completion in run.completions]
        last = sorted(starts)[rows - 1]
        waits = [1 + sum(bool(step.decoding) for step in run.steps[start : last + 1]) for start in starts]
        requests = [
            replace(request, max_tokens=min(request.max_tokens + wait, engine.length - len(request.prompt)))
            for request, wait in zip(requests, waits, strict=True)
        ]
        evidence.note("outputs were lengthened, as the scheduler admits requests slowly")
        run = engine.generate(requests, watch=watch)
    return run


def require_together(engine: Stepped, run: Run) -> None:
    facts, rows, most = engine.facts, len(run.completions), max(run.decode_batch_sizes)
    lengths = (len(each.request.prompt) + each.request.max_tokens for each in run.completions)
    if most < rows and 0 < (facts.kv_cache_blocks or 0) <= sum(-(-length // facts.block_size) for length in lengths):
        raise ruled_out(Reason.SIZE, f"{rows} requests in its cache of {facts.kv_cache_blocks} blocks")
    if most < rows:
        raise Nonconformance(
            "The engine never decodes a full batch.",
            f"It takes {facts.max_sequences} sequences, and of {rows} requests at most {most} ran in one step.",
        )
    evidence.witness(f"{rows} rows decoded in one step", rows in run.decode_batch_sizes)
