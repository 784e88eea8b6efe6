"""The host reference: Transformers scores the engine's own tokens. This process never imports vLLM."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers

from vllm_conformance.core.pooling import PoolingRequest
from vllm_conformance.core.traffic import Floats
from vllm_conformance.models.checkpoint import TEXT_ONLY, Checkpoint
from vllm_conformance.models.child import checkpoints, configs, describing, drafters, tokenizing, weights
from vllm_conformance.models.child.tasks import TASKS, Transcription
from vllm_conformance.models.recipes import Model
from vllm_conformance.process.service import Service
from vllm_conformance.reference.child import drafting, inspecting, loading, pooling, rounding, seeing
from vllm_conformance.reference.child.captured import Captured, Point
from vllm_conformance.reference.child.chunking import CHUNK, LONG_PROMPT, Chunker
from vllm_conformance.reference.child.forcing import Forcing
from vllm_conformance.reference.child.passes import Passes
from vllm_conformance.reference.child.scorer import scorer_digest
from vllm_conformance.reference.protocol import (
    DISTURBING_SEED,
    Conditions,
    DrawPicture,
    Embed,
    Inspect,
    Inspection,
    Passage,
    Prepare,
    ReadVocabulary,
    ReferenceQuestion,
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

# fp32 has no finer dtype to be measured against, so its noise is taken as this share of bf16's.
FP32_NOISE_SHARE = 2.0**-10
BATCH_TOKENS = 2048
BATCH_LOGITS = 2**25
# Sequences are padded to a multiple of this; a causal model does not see the padding.
LENGTH_STEP = 8
# By row, the logits of its "output" and the logprobs of its "prompt".
Parts = dict[tuple[int, str], Floats]


class ReferenceService(Service):
    questions = ReferenceQuestion

    def answer(self, question: ReferenceQuestion) -> object:
        match question:
            case Prepare(model, seed, trust_remote_code):
                return self.prepare(model, seed, trust_remote_code)
            case ScorePassages(passages, conditions):
                return self.score(passages, conditions)
            case ScorePooling(requests, dtype):
                return self.score_pooling(requests, dtype)
            case DrawPicture(seed, width, height, upper_half):
                return seeing.picture(self._processor(), seed, width, height, upper_half)
            case TokenizeWithImages(pngs, text):
                return seeing.conversation(self._processor(), pngs, text)
            case Embed(tokens):
                return self._exact.get_input_embeddings()(torch.tensor(tokens)).numpy().tobytes()
            case ReadVocabulary():
                return tokenizing.read_vocabulary(self._tokenizer(), self._checkpoint.vocabulary)
            case Tokenize(str() as text):
                return self._tokenizer().encode(text)
            case Tokenize(messages):
                return self._tokenizer().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            case Inspect():
                return self.inspect(question)
            case ScoreDrafts():
                return self.score_drafts(question)
            case WriteAdapter(seed, folder, adapts_head, prefix):
                checkpoints.write_adapter(self._exact, seed, Path(folder), adapts_head, prefix)
            case WriteDraftingHead(method, folder):
                drafters.build_head(method, self._exact).save(Path(self._checkpoint.path), Path(folder))
            case WriteDraft(folder):
                self.write_draft(Path(folder))
        return None

    def prepare(self, model: Model, seed: int, trust_remote_code: bool) -> Checkpoint:
        transformers.logging.disable_progress_bar()
        torch.set_grad_enabled(False)
        self._exact: Any = None
        self._rounded: dict[str, Any] = {}
        self._chunks_exactly, self._is_trained = False, not model.recipe
        if model.recipe:
            folder = checkpoints.write_tiny(
                model.recipe, seed, model.length, model.reads_text, model.vocabulary, model.predictable
            )
        else:
            folder = checkpoints.locate(model.selector)
        self._tokenizer = cache(
            lambda: transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        )
        if "unreferenced" in model.kinds:
            stated = json.loads((folder / "config.json").read_bytes())
            return describing.describe(folder, configs.classless(stated), model)
        config = checkpoints.read_config(folder, trust_remote_code)
        configs.override(config, model.overrides)
        self._processor = cache(
            lambda: transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=trust_remote_code)
        )
        checkpoint = describing.describe(folder, config, model)
        self._exact, self._inputs = loading.load(model.selector, checkpoint, config, trust_remote_code)
        loading.shorten_delta_rule_chunks(self._exact)
        if checkpoint.task == TEXT_ONLY:  # Some models cannot do without their towers.
            TASKS[TEXT_ONLY].reference_logits(self._exact, torch.tensor([[3, 4]]), [[3, 4]])
        self._checkpoint = replace(checkpoint, scorer=f"{scorer_digest(folder, self._exact)} {model.overrides}")
        return self._checkpoint

    def write_draft(self, folder: Path) -> None:
        """The model slightly disturbed, so that it guesses right often but not always."""
        with self._merged([self._exact], DISTURBING_SEED):
            self._exact.save_pretrained(folder)
        for file in (*Path(self._checkpoint.path).glob("tokenizer*"), *Path(self._checkpoint.path).glob("*process*")):
            (folder / file.name).write_bytes(file.read_bytes())

    def score_drafts(self, question: ScoreDrafts) -> list[Score]:
        passes, exact = self._passes(question.dtype), drafters.build_head(question.method, self._exact)
        heads = {passes.exact: exact, passes.rounded: rounding.rounded_copy(exact, passes.rounded.dtype)}

        def leads(model: Any) -> dict[int, Floats]:
            self.beat()
            return dict(
                enumerate(drafting.leads(model, heads[model], each, question.drafts) for each in question.passages)
            )

        return list(passes.score(leads).values())

    def score(self, passages: Sequence[Passage], conditions: Conditions) -> list[Scores]:
        passes = self._passes(conditions.dtype, conditions.rounds_inputs)
        first_chunk = (self._checkpoint.rope_switch or 0) + 1 if conditions.long_rope else CHUNK
        longest_whole = max(LONG_PROMPT, first_chunk) if self._checkpoint.task != Transcription.name else math.inf
        scores: dict[tuple[int, str], Score] = {}
        for adapter in {(each.adapter_seed, each.adapts_head) for each in passages}:
            alike = {row: each for row, each in enumerate(passages) if (each.adapter_seed, each.adapts_head) == adapter}
            long = {row: each for row, each in alike.items() if len(each.prompt) > longest_whole and not each.pngs}
            short = [row for row in alike if row not in long]
            if long and not self._chunks_exactly:
                Chunker(self._exact, self.beat, first_chunk).require_exact(next(iter(long.values())).prompt)
                self._chunks_exactly = True
            merged = self._merged([passes.exact, passes.rounded], *adapter)
            with merged, rounding.keys_and_values(self._exact, conditions.rounding):
                scores |= passes.score(partial(self._in_chunks, long, first_chunk))
                for batch, tokens in self._batches(passages, short, conditions.long_rope):
                    scores |= passes.score(partial(self._whole, {row: passages[row] for row in batch}, tokens))
        return [Scores(scores[row, "output"], scores.get((row, "prompt"))) for row in range(len(passages))]

    def inspect(self, question: Inspect) -> Inspection:
        passages, pooled, conditions = question.sequences or [], question.pooled or [], question.conditions
        sequences = [each.prompt + each.output for each in passages] + [each.prompt for each in pooled]
        captured, passes = (
            Captured(question.capture_file, sequences),
            self._passes(conditions.dtype, conditions.rounds_inputs),
        )
        least_noise = passes.share * torch.finfo(passes.rounded.dtype).eps / 4

        def compared(row: int) -> list[inspecting.Compared]:
            forcing = Forcing(captured, row, len(sequences[row]))

            def expected(model: Any) -> dict[Point, Floats]:
                language = model.get_decoder() if "vision" in self._checkpoint.traits else model
                with forcing.during(model, language) as values:
                    if pooled:
                        pooling.vector(model, self._processor, self._checkpoint.pooling, pooled[row])
                    else:
                        [(_, tokens)] = self._batches(passages, [row], conditions.long_rope)
                        self._whole({row: passages[row]}, tokens, model)
                return values

            adapter = (None, False) if pooled else (passages[row].adapter_seed, passages[row].adapts_head)
            with (
                self._merged([passes.exact, passes.rounded], *adapter),
                rounding.keys_and_values(self._exact, conditions.rounding),
            ):
                return inspecting.compared(row, forcing.checked, passes.score(expected), least_noise)

        points = [compared(row) for row in range(len(sequences))]
        return inspecting.inspection(captured, points, self._checkpoint.head_size, question.evidence_file)

    def score_pooling(self, requests: Sequence[PoolingRequest], dtype: str) -> list[Score]:
        def vectors(model: Any) -> dict[int, Floats]:
            self.beat()
            vector = partial(pooling.vector, model, self._processor, self._checkpoint.pooling)
            return dict(enumerate(map(vector, requests)))

        return list(self._passes(dtype).score(vectors).values())

    def _whole(self, passages: Mapping[int, Passage], tokens: Any, model: Any) -> Parts:
        first = next(iter(passages.values()))
        if first.pngs:
            logits = seeing.logits_with_images(model, self._processor(), tokens, len(first.prompt), first.pngs)
        else:
            prompts = [passage.prompt for passage in passages.values()]
            logits = TASKS[self._checkpoint.task].reference_logits(model, tokens, prompts)
        self.beat()
        rows = zip(passages.items(), logits, strict=True)
        return _parts((row, *_picked(passage, own)) for (row, passage), own in rows)

    def _in_chunks(self, passages: Mapping[int, Passage], first_chunk: int, model: Any) -> Parts:
        return _parts(Chunker(model, self.beat, first_chunk).score(passages))

    def _passes(self, dtype: str, rounds_inputs: bool = False) -> Passes:
        share, narrow = (FP32_NOISE_SHARE, "bfloat16") if dtype == "float32" else (1.0, dtype)
        if narrow not in self._rounded:
            self._rounded[narrow] = rounding.rounded_copy(self._exact, getattr(torch, narrow))
        has_routers = "moe" in self._checkpoint.traits
        return Passes(
            self._exact, self._rounded[narrow], share, has_routers, self._inputs, rounds_inputs, self._is_trained
        )

    @contextlib.contextmanager
    def _merged(self, models: Sequence[Any], adapter_seed: int | None, with_head: bool = False) -> Iterator[None]:
        factors = {}
        if adapter_seed is not None:
            factors = weights.adapter_factors(self._exact, adapter_seed, checkpoints.ADAPTER_RANK, with_head)
        originals = []
        for name, (a, b) in factors.items():
            layer = self._exact.get_submodule(name)
            merged = layer.weight + weights.as_laid_out(checkpoints.ADAPTER_SCALING * b @ a, layer)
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
            if passages[row].pngs:
                yield [row], torch.tensor([passages[row].prompt + passages[row].output])
                continue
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


def _picked(passage: Passage, logits: Any) -> tuple[Floats, Floats | None]:
    first = len(passage.prompt) - 1
    output = logits[first : first + len(passage.output)].numpy().copy()
    if passage.prompt_ids is None:
        return output, None
    return output, logits[:first].log_softmax(-1).gather(-1, torch.from_numpy(passage.prompt_ids).clamp_min(0)).numpy()


def _parts(rows: Iterable[tuple[int, Floats, Floats | None]]) -> Parts:
    return {
        (row, part): values
        for row, output, prompt in rows
        for part, values in (("output", output), ("prompt", prompt))
        if values is not None
    }
