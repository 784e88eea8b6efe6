"""The host reference: Transformers scores the engine's own tokens. This process never imports vLLM."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from vllm_conformance.core.errors import UsageError
from vllm_conformance.models.checkpoint import Checkpoint
from vllm_conformance.models.child import checkpoints, configs, tokenizing, weights
from vllm_conformance.models.child.tasks import TASKS, Generation
from vllm_conformance.models.recipes import Model
from vllm_conformance.process.service import Service
from vllm_conformance.reference.child import rounding
from vllm_conformance.reference.child.chunking import CHUNK, LONG_PROMPT, Chunker
from vllm_conformance.reference.child.scorer import scorer_digest
from vllm_conformance.reference.protocol import (
    Conditions,
    Passage,
    Prepare,
    ReadVocabulary,
    ReferenceQuestion,
    Score,
    ScorePassages,
    Scores,
    Tokenize,
    WriteAdapter,
    WriteDraft,
)

# fp32 has no finer dtype to be measured against, so its noise is taken as this share of bf16's.
FP32_NOISE_SHARE = 2.0**-10
BATCH_TOKENS = 2048
BATCH_LOGITS = 2**25
# Sequences are padded to a multiple of this; a causal model does not see the padding.
LENGTH_STEP = 8


class ReferenceService(Service):
    questions = ReferenceQuestion

    def answer(self, question: ReferenceQuestion) -> object:
        match question:
            case Prepare(model, seed, trust_remote_code):
                return self.prepare(model, seed, trust_remote_code)
            case ScorePassages(passages, conditions):
                return self.score(passages, conditions)
            case ReadVocabulary():
                return tokenizing.read_vocabulary(self._tokenizer(), self._checkpoint.vocabulary)
            case Tokenize(str() as text):
                return self._tokenizer().encode(text)
            case Tokenize(messages):
                return self._tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            case WriteAdapter(seed, folder):
                checkpoints.write_adapter(self._exact, seed, Path(folder))
            case WriteDraft(folder):
                self.write_draft(Path(folder))
        return None

    def prepare(self, model: Model, seed: int, trust_remote_code: bool) -> Checkpoint:
        transformers.logging.disable_progress_bar()
        torch.set_grad_enabled(False)
        self._exact: Any = None
        self._rounded: dict[str, Any] = {}
        self._chunks_exactly = False
        if model.recipe:
            folder = checkpoints.write_tiny(model.recipe, seed, model.length, model.reads_text, model.vocabulary)
        else:
            folder = checkpoints.locate(model.selector)
        self._tokenizer = cache(
            lambda: transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        )
        config = checkpoints.read_config(folder, trust_remote_code)
        configs.override(config, model.overrides)
        checkpoints.require_memory(model.selector, checkpoints.file_sizes(folder))
        try:
            self._exact = checkpoints.model_class(config).from_pretrained(
                folder,
                config=config,
                dtype=torch.float32,
                attn_implementation="eager",  # The only one that has every mechanism, soft caps among them.
                experts_implementation="eager",
                trust_remote_code=trust_remote_code,
            )
        except Exception as error:
            checkpoints.refuse_remote_code(model.selector, error)
            raise UsageError(f"model {model.selector}: the host reference cannot load it: {error}") from error
        scorer = f"{scorer_digest(folder, self._exact)} {model.overrides}"
        self._checkpoint = replace(checkpoints.describe(folder, config), scorer=scorer)
        return self._checkpoint

    def write_draft(self, folder: Path) -> None:
        """The model slightly disturbed, so that it guesses right often but not always."""
        with self._merged([self._exact], adapter_seed=0):
            self._exact.save_pretrained(folder)
        for file in Path(self._checkpoint.path).glob("tokenizer*"):
            (folder / file.name).write_bytes(file.read_bytes())

    def score(self, passages: Sequence[Passage], conditions: Conditions) -> list[Scores]:
        dtype = conditions.dtype
        share = FP32_NOISE_SHARE if dtype == "float32" else 1.0
        models = (self._exact, self._in_dtype("bfloat16" if dtype == "float32" else dtype))
        first_chunk = (self._checkpoint.rope_switch or 0) + 1 if conditions.long_rope else CHUNK
        longest_whole = max(LONG_PROMPT, first_chunk) if self._checkpoint.task == Generation.name else math.inf
        scores: dict[int, Scores] = {}
        for adapter_seed in {passage.adapter_seed for passage in passages}:
            alike = {row: passage for row, passage in enumerate(passages) if passage.adapter_seed == adapter_seed}
            long = {row: passage for row, passage in alike.items() if len(passage.prompt) > longest_whole}
            short = [row for row in alike if row not in long]
            if long and not self._chunks_exactly:
                Chunker(self._exact, self.beat, first_chunk).require_exact(next(iter(long.values())).prompt)
                self._chunks_exactly = True
            with self._merged(models, adapter_seed), rounding.keys_and_values(self._exact, conditions.rounding):
                scores |= self._score_in_chunks(long, [Chunker(each, self.beat, first_chunk) for each in models], share)
                scores |= self._score_whole(
                    passages, self._batches(passages, short, conditions.long_rope), models, share
                )
        return [scores[row] for row in range(len(passages))]

    def _score_whole(
        self, passages: Sequence[Passage], batches: Iterator[tuple[list[int], Any]], models: Sequence[Any], share: float
    ) -> dict[int, Scores]:
        logits_of = TASKS[self._checkpoint.task].reference_logits
        scores: dict[int, Scores] = {}
        for batch, tokens in batches:
            prompts = [passages[row].prompt for row in batch]
            exact = logits_of(models[0], tokens, prompts)
            with rounding.AccumulateInFp32():
                rounded = logits_of(models[1], tokens, prompts)
            rounded = torch.lerp(exact, rounded, share)
            scores |= {row: _pick(passages[row], exact[at], rounded[at]) for at, row in enumerate(batch)}
            self.beat()
        return scores

    def _score_in_chunks(
        self, passages: dict[int, Passage], chunkers: list[Chunker], share: float
    ) -> dict[int, Scores]:
        def score(exact: Any, rounded: Any) -> Score:
            return Score(exact, exact + np.float32(share) * (rounded - exact))

        exact = list(chunkers[0].score(passages))
        with rounding.AccumulateInFp32():
            pairs = zip(exact, chunkers[1].score(passages), strict=True)
            return {
                row: Scores(score(output, rounded_output), None if prompt is None else score(prompt, rounded_prompt))
                for (row, output, prompt), (_, rounded_output, rounded_prompt) in pairs
            }

    def _in_dtype(self, dtype: str) -> Any:
        if dtype not in self._rounded:
            self._rounded[dtype] = rounding.rounded_copy(self._exact, getattr(torch, dtype))
        return self._rounded[dtype]

    @contextlib.contextmanager
    def _merged(self, models: Sequence[Any], adapter_seed: int | None) -> Iterator[None]:
        factors = {}
        if adapter_seed is not None:
            factors = weights.adapter_factors(self._exact, adapter_seed, checkpoints.ADAPTER_RANK)
        originals = []
        for name, (a, b) in factors.items():
            merged = self._exact.get_submodule(name).weight + checkpoints.ADAPTER_SCALING * b @ a
            for weight in (model.get_submodule(name).weight for model in models):
                originals.append((weight, weight.data))
                weight.data = merged.to(weight.dtype)
        try:
            yield
        finally:
            for weight, original in originals:
                weight.data = original

    def _batches(
        self, passages: Sequence[Passage], rows: list[int], long_rope: bool
    ) -> Iterator[tuple[list[int], Any]]:
        by_length: dict[int, list[int]] = {}
        for row in rows:
            length = len(passages[row].prompt) + len(passages[row].output)
            by_length.setdefault(padded_length(length, self._checkpoint.rope_switch, long_rope), []).append(row)
        budget = min(BATCH_TOKENS, BATCH_LOGITS // self._exact.config.get_text_config().vocab_size)
        for length, alike in by_length.items():
            size = max(1, budget // length)
            for batch in (alike[start : start + size] for start in range(0, len(alike), size)):
                sequences = [passages[row].prompt + passages[row].output for row in batch]
                yield (
                    batch,
                    torch.tensor([tokens + tokens[-1:] * (length - len(tokens)) for tokens in sequences]),
                )


def padded_length(length: int, rope_switch: int | None, long_rope: bool) -> int:
    """Transformers picks LongRoPE's table by the padded length, so that must lie on the engine's side of the switch."""
    if rope_switch and long_rope:
        length = max(length, rope_switch + 1)
    padded = -(-length // LENGTH_STEP) * LENGTH_STEP
    return min(padded, rope_switch) if rope_switch and not long_rope else padded


def _pick(passage: Passage, exact: Any, rounded: Any) -> Scores:
    first = len(passage.prompt) - 1
    output = Score(*(logits[first : first + len(passage.output)].numpy().copy() for logits in (exact, rounded)))
    if passage.prompt_ids is None:
        return Scores(output, None)
    ids = torch.from_numpy(passage.prompt_ids).clamp_min(0)
    return Scores(
        output,
        Score(*(logits[:first].log_softmax(-1).gather(-1, ids).numpy() for logits in (exact, rounded))),
    )
