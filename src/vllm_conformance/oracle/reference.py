"""The checks' handle on the host reference."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from vllm_conformance.core.digests import json_digest
from vllm_conformance.core.pooling import PoolingRun
from vllm_conformance.core.traffic import Adapter, Completion, Floats, Request, Run
from vllm_conformance.core.unsupported import Reason, ruled_out
from vllm_conformance.models.checkpoint import Checkpoint
from vllm_conformance.models.recipes import Model
from vllm_conformance.models.vocabulary import Vocabulary
from vllm_conformance.oracle.assertions import malformed
from vllm_conformance.oracle.audit import Audited, audit_one, scored_ids
from vllm_conformance.oracle.drafts import leads_of
from vllm_conformance.oracle.grammar import Masks, allowed
from vllm_conformance.oracle.logprobs_modes import RAW
from vllm_conformance.oracle.processing import Mistake, log_softmax
from vllm_conformance.oracle.shape import malformation
from vllm_conformance.oracle.vectors import Judged
from vllm_conformance.reference.client import ReferenceClient
from vllm_conformance.reference.protocol import (
    DISTURBING_SEED,
    Conditions,
    DraftingMethod,
    DrawPicture,
    Embed,
    Inspect,
    Inspection,
    Passage,
    Picture,
    RoundKeysAndValues,
    Score,
    ScoreDrafts,
    ScorePassages,
    ScorePooling,
    Scores,
    Tokenize,
    TokenizeWithImages,
    WriteAdapter,
    WriteDraft,
    WriteDraftingHead,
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
    logprobs_mode: str = RAW
    _rounds_inputs: Callable[[], bool] = lambda: False

    @property
    def checkpoint(self) -> Checkpoint:
        return self._client.checkpoint(self._model)

    @property
    def vocabulary(self) -> Vocabulary:
        return self._client.vocabulary(self._model)

    def tokenize(self, prompt: str | list[dict[str, str]]) -> tuple[int, ...]:
        """A text, or a conversation through the chat template."""
        if not (isinstance(prompt, str) or self.vocabulary.has_chat_template):
            raise ruled_out(Reason.MODEL, "a chat template")
        return self._client.ask(self._model, Tokenize(prompt))

    def audit(self, run: Run, mistakes: Collection[Mistake] = (), fp8_kv_cache: bool = False) -> list[Audited]:
        """Score the engine's own tokens. Short, empty or non-finite output fails here."""
        checkpoint, conditions = self.checkpoint, self._conditions(fp8_kv_cache)
        for completion in run.completions:
            if fault := malformation(completion, checkpoint.vocabulary, checkpoint.eos, self.logprobs_mode):
                raise malformed(f"{completion} {fault}", [completion])

        def masks(completion: Completion) -> Masks | None:
            return (
                allowed(completion, self.vocabulary, checkpoint.eos) if completion.request.structured_outputs else None
            )

        def judge() -> list[dict[str, Any]]:
            scores = self._scores([_passage(completion) for completion in run.completions], conditions)
            pairs = zip(run.completions, scores, strict=True)
            entries = (
                audit_one(completion, score, checkpoint.eos, mistakes, masks(completion), self.logprobs_mode)
                for completion, score in pairs
            )
            # The engine's output is not kept: it is in the key, so it must come again bit for bit.
            return [{name: part for name, part in vars(entry).items() if name != "completion"} for entry in entries]

        inputs = (
            "audit",
            run.completions,
            sorted(mistake.name for mistake in mistakes),
            conditions,
            self.logprobs_mode,
        )
        judged = zip(run.completions, self._cached(inputs, judge), strict=True)
        return [Audited(completion, **parts) for completion, parts in judged]

    def audit_vectors(self, run: PoolingRun) -> Judged:
        question = ScorePooling([result.request for result in run.results], self._conditions().dtype)
        return list(zip(run.results, self._client.ask(self._model, question), strict=True))

    def inspect(self, run: Run | PoolingRun, capture_file: str, evidence_file: str) -> Inspection:
        passages = None if isinstance(run, PoolingRun) else [_passage(completion) for completion in run.completions]
        pooled = [result.request for result in run.results] if isinstance(run, PoolingRun) else None
        return self._client.ask(self._model, Inspect(capture_file, passages, pooled, self._conditions(), evidence_file))

    def expected_logprobs(self, completion: Completion) -> dict[str, Floats]:
        """By phase, the fp32 values of the logprobs that the engine reported."""
        [scores], found = self._scores([_passage(completion)]), {}
        if scores.prompt and completion.prompt_logprobs:
            found["prompt"] = scores.prompt.exact[:, : completion.prompt_logprobs.ids.shape[1]]
        if completion.logprobs:
            found["decode"] = np.take_along_axis(log_softmax(scores.output.exact), completion.logprobs.ids, axis=1)
        return found

    def picture(self, seed: int, width: int, height: int, upper_half: tuple[int, ...] = ()) -> Picture:
        return self._client.ask(self._model, DrawPicture(seed, width, height, upper_half))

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
            raise ruled_out(Reason.REFERENCE, argument)
        switch = self.checkpoint.rope_switch
        rounding = RoundKeysAndValues("e4m3") if fp8_kv_cache else self._rounding
        long_rope = switch is not None and self._engine_length() > switch
        return Conditions(self._dtype, rounding, long_rope, self._rounds_inputs())

    def _cached(self, inputs: object, score: Callable[[], Scored]) -> Scored:
        return self._cache.get((self.checkpoint.scorer, inputs), score)

    def new_folder(self) -> str:
        """It goes when the run ends."""
        return tempfile.mkdtemp(dir=self._scratch)

    def adapter(
        self, name: str, id: int, seed: int, path: str | None = None, *, adapts_head: bool = False, prefix: str = ""
    ) -> Adapter:
        """Write a LoRA adapter. The same one always gets the same folder, as vLLM refuses an id that moves."""
        own = json_digest([self._model.name, name, id, seed, adapts_head, prefix])
        folder = path or str(Path(self._scratch, f"adapter-{own}"))
        self._client.ask(self._model, WriteAdapter(seed, str(folder), adapts_head, prefix))
        return Adapter(name, id, folder, seed, adapts_head=adapts_head)

    def draft_model(self) -> str:
        """The folder of a checkpoint with slightly other weights."""
        self._client.ask(self._model, WriteDraft(folder := self.new_folder()))
        return folder

    def audit_as_draft_model(self, run: Run) -> list[Audited]:
        """For an engine that has loaded that checkpoint in place of its own."""
        merged = Adapter("other weights", 0, "", DISTURBING_SEED)
        completions = (replace(done, request=replace(done.request, adapter=merged)) for done in run.completions)
        return self.audit(replace(run, completions=tuple(completions)))

    def drafting_head(self, method: DraftingMethod) -> str:
        self._client.ask(self._model, WriteDraftingHead(method, folder := self.new_folder()))
        return folder

    def draft_leads(self, run: Run, method: DraftingMethod | Literal["draft"], drafts: int) -> list[Score]:
        """For each completion, by output token and draft: how far the drafter puts that token above every other."""
        passages = [Passage(done.request.prompt, done.tokens) for done in run.completions]
        if method != "draft":
            return self._client.ask(self._model, ScoreDrafts(method, passages, drafts, self._conditions().dtype))
        scores = self._scores([replace(each, adapter_seed=DISTURBING_SEED) for each in passages])
        return [leads_of(score.output, each.output, drafts) for score, each in zip(scores, passages, strict=True)]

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
        bool(request.adapter and request.adapter.adapts_head),
    )
