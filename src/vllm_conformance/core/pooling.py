"""Requests to a model that gives vectors, and what an engine made of them."""

from __future__ import annotations

from dataclasses import dataclass

from vllm_conformance.core.traffic import Floats, Images, Step


@dataclass(frozen=True)
class PoolingRequest:
    prompt: tuple[int, ...]
    # Normalise an embedding, or turn scores into probabilities.
    activated: bool = False
    # Where the document begins, in a query and a document that are ranked as a pair.
    second_segment: int | None = None
    images: Images | None = None

    def __str__(self) -> str:
        settings = (f", {name}={value}" for name, value in vars(self).items() if value and name != "prompt")
        return f"{len(self.prompt)}-token prompt{''.join(settings)}"


@dataclass(frozen=True)
class Pooled:
    request: PoolingRequest
    row: int
    values: Floats
    cached_tokens: int = 0

    def __str__(self) -> str:
        return f"request {self.row} ({self.request})"


@dataclass(frozen=True)
class PoolingRun:
    results: tuple[Pooled, ...]
    steps: tuple[Step, ...]
