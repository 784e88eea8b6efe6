"""The checks' handle on the host reference."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from vllm_conformance.core.errors import Unsupported
from vllm_conformance.core.pooling import PoolingRun
from vllm_conformance.core.traffic import Adapter, Completion, Floats, Request, Run
from vllm_conformance.models.checkpoint import Checkpoint
from vllm_conformance.models.recipes import Model
from vllm_conformance.models.vocabulary import Vocabulary
from vllm_conformance.oracle.assertions import require
from vllm_conformance.oracle.audit import Audited, audit_one, log_softmax, scored_ids
from vllm_conformance.oracle.grammar import Masks, allowed
from vllm_conformance.oracle.processing import Mistake
from vllm_conformance.oracle.shape import malformation
from vllm_conformance.oracle.vectors import Judged
from vllm_conformance.reference.client import ReferenceClient
from vllm_conformance.reference.protocol import (
    Conditions,
    DrawPicture,
    Embed,
    Passage,
    Picture,
    RoundKeysAndValues,
    ScorePassages,
    ScorePooling,
    Scores,
    Tokenize,
    TokenizeWithImages,
    WriteAdapter,
    WriteDraft,
)
from vllm_conformance.reference.score_cache import ScoreCache, Scored

# Scores are fetched in portions of this many logits, so that memory does not grow with the workload.
PORTION_LOGITS = 2**24


@dataclass(frozen=True)
class Reference:
    _client: ReferenceClient
    _cache: ScoreCache
    _scratch: Path
    _model: Model
    _dtype: str
    _rounding: RoundKeysAndValues | None
    # Asked only where it matters, as it may boot the engine.
    _engine_length: Callable[[], int]
    # Names an argument of the engine's that changes the arithmetic in a way that the reference cannot repeat.
    _unfollowed: Callable[[Checkpoint], str | None] = lambda checkpoint: None

    @property
    def checkpoint(self) -> Checkpoint:
        return self._client.checkpoint(self._model)

    @property
    def vocabulary(self) -> Vocabulary:
        return self._client.vocabulary(self._model)

    def tokenize(self, prompt: str | list[dict[str, str]]) -> tuple[int, ...]:
        """A text, or a conversation through the chat template."""
        if not (isinstance(prompt, str) or self.vocabulary.has_chat_template):
            raise Unsupported("The model has no chat template.")
        return self._client.ask(self._model, Tokenize(prompt))

    def audit(self, run: Run, mistakes: Collection[Mistake] = (), fp8_kv_cache: bool = False) -> list[Audited]:
        """Score the engine's own tokens. Short, empty or non-finite output fails here."""
        checkpoint, conditions = self.checkpoint, self._conditions(fp8_kv_cache)
        for completion in run.completions:
            fault = malformation(completion, checkpoint.vocabulary, checkpoint.eos)
            require(not fault, "The engine's output is malformed.", f"The engine is wrong: {completion} {fault}.")

        def masks(completion: Completion) -> Masks | None:
            return (
                allowed(completion, self.vocabulary, checkpoint.eos) if completion.request.structured_outputs else None
            )

        def judge() -> list[dict[str, Any]]:
            scores = self._scores([_passage(completion) for completion in run.completions], conditions)
            pairs = zip(run.completions, scores, strict=True)
            entries = (
                audit_one(completion, score, checkpoint.eos, mistakes, masks(completion)) for completion, score in pairs
            )
            # The engine's output is not kept: it is in the key, so it must come again bit for bit.
            return [{name: part for name, part in vars(entry).items() if name != "completion"} for entry in entries]

        inputs = ("audit", run.completions, sorted(mistake.name for mistake in mistakes), conditions)
        judged = zip(run.completions, self._cached(inputs, judge), strict=True)
        return [Audited(completion, **parts) for completion, parts in judged]

    def audit_vectors(self, run: PoolingRun) -> Judged:
        question = ScorePooling([result.request for result in run.results], self._conditions().dtype)
        return list(zip(run.results, self._client.ask(self._model, question), strict=True))

    def picture(self, seed: int, width: int, height: int) -> Picture:
        return self._client.ask(self._model, DrawPicture(seed, width, height))

    def tokenize_with_images(self, pngs: Sequence[bytes], text: str) -> tuple[int, ...]:
        return self._client.ask(self._model, TokenizeWithImages(tuple(pngs), text))

    def embedded(self, request: Request) -> Request:
        """The same request, with its prompt given as embeddings."""
        return replace(request, embeddings=self._client.ask(self._model, Embed(request.prompt)))

    def next_logits(self, prompts: Sequence[tuple[int, ...]]) -> list[Floats]:
        passages = [Passage(prompt, (0,)) for prompt in prompts]
        inputs = ("next", prompts, self._conditions())
        return self._cached(inputs, lambda: [score.output.exact[0] for score in self._scores(passages)])

    def next_logprobs(self, prompts: Sequence[tuple[int, ...]]) -> tuple[Floats, Floats]:
        """A row a prompt: in fp32, and as the cell's dtype would honestly give them."""
        scores = [score.output for score in self._scores([Passage(prompt, (0,)) for prompt in prompts])]
        return log_softmax(np.vstack([each.exact for each in scores])), log_softmax(
            np.vstack([each.rounded for each in scores])
        )

    def _conditions(self, fp8_kv_cache: bool = False) -> Conditions:
        if argument := self._unfollowed(self.checkpoint):
            raise Unsupported(f"The host reference cannot follow the engine argument {argument}.")
        switch = self.checkpoint.rope_switch
        rounding = RoundKeysAndValues("e4m3") if fp8_kv_cache else self._rounding
        return Conditions(self._dtype, rounding, long_rope=switch is not None and self._engine_length() > switch)

    def _cached(self, inputs: object, score: Callable[[], Scored]) -> Scored:
        return self._cache.get((self.checkpoint.scorer, inputs), score)

    def adapter(self, name: str, id: int, seed: int, path: str | None = None) -> Adapter:
        """Write a LoRA adapter, into a new folder unless `path` is given."""
        folder = path or str(Path(tempfile.mkdtemp(dir=self._scratch), "adapter"))
        self._client.ask(self._model, WriteAdapter(seed, str(folder)))
        return Adapter(name, id, folder, seed)

    def draft_model(self) -> str:
        folder = tempfile.mkdtemp(dir=self._scratch)
        self._client.ask(self._model, WriteDraft(folder))
        return folder

    def _scores(self, passages: list[Passage], conditions: Conditions | None = None) -> Iterator[Scores]:
        conditions = conditions or self._conditions()
        longest = max((len(passage.output) for passage in passages), default=1)
        size = max(1, PORTION_LOGITS // (longest * self.checkpoint.vocabulary))
        for start in range(0, len(passages), size):
            yield from self._client.ask(self._model, ScorePassages(passages[start : start + size], conditions))


def _passage(completion: Completion) -> Passage:
    request, prompt_logprobs = completion.request, completion.prompt_logprobs
    return Passage(
        request.prompt,
        completion.tokens,
        scored_ids(prompt_logprobs) if prompt_logprobs else None,
        request.adapter.seed if request.adapter else None,
        request.images.pngs if request.images else (),
    )
