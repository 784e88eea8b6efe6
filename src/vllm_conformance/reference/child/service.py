"""The host reference: Transformers scores the engine's own tokens. This process never imports vLLM."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from vllm_conformance.core.errors import UsageError
from vllm_conformance.engine.facts import Checkpoint
from vllm_conformance.lab.spec import MAX_LENGTH
from vllm_conformance.models.catalogue import Model
from vllm_conformance.models.child import audio, checkpoints, weights
from vllm_conformance.process.service import Service
from vllm_conformance.reference.child import rounding
from vllm_conformance.reference.child.scorer import scorer_digest
from vllm_conformance.reference.protocol import Passage, Score, Scores

# fp32 has no finer dtype to be measured against, so its noise is taken as this share of bf16's.
FP32_NOISE_SHARE = 2.0**-10
BATCH_TOKENS = 2048
BATCH_LOGITS = 2**25
# Sequences are padded to a multiple of this; a causal model does not see the padding.
LENGTH_STEP = 8


class ReferenceService(Service):
    def prepare(self, model: Model, seed: int, trust_remote_code: bool) -> Checkpoint:
        transformers.logging.disable_progress_bar()
        torch.set_grad_enabled(False)
        self._exact: Any = None
        self._rounded: dict[str, Any] = {}
        folder = checkpoints.write_tiny(model.recipe, seed) if model.recipe else checkpoints.locate(model.selector)
        config = checkpoints.read_config(folder, trust_remote_code)
        checkpoints.require_memory(model.selector, checkpoints.file_sizes(folder))
        try:
            self._exact = checkpoints.model_class(config).from_pretrained(
                folder,
                dtype=torch.float32,
                attn_implementation="eager",  # The only one that has every mechanism, soft caps among them.
                experts_implementation="eager",
                trust_remote_code=trust_remote_code,
            )
        except Exception as error:
            checkpoints.refuse_remote_code(model.selector, error)
            raise UsageError(f"model {model.selector}: the host reference cannot load it: {error}") from error
        return replace(checkpoints.describe(folder, config), scorer=scorer_digest(folder, self._exact))

    def write_adapter(self, seed: int, folder: Path) -> None:
        checkpoints.write_adapter(self._exact, seed, folder)

    def write_draft(self, source: Path, folder: Path) -> None:
        """The model slightly disturbed, so that it guesses right often but not always."""
        with self._merged([self._exact], adapter_seed=0):
            self._exact.save_pretrained(folder)
        for file in source.glob("tokenizer*"):
            (folder / file.name).write_bytes(file.read_bytes())

    def score(self, passages: Sequence[Passage], dtype: str, fp8_kv_cache: bool) -> list[Scores]:
        share = FP32_NOISE_SHARE if dtype == "float32" else 1.0
        models = (self._exact, self._in_dtype("bfloat16" if dtype == "float32" else dtype))
        scores: dict[int, Scores] = {}
        for adapter_seed in {passage.adapter_seed for passage in passages}:
            rows = [row for row, passage in enumerate(passages) if passage.adapter_seed == adapter_seed]
            with self._merged(models, adapter_seed), rounding.fp8_keys_and_values(self._exact, fp8_kv_cache):
                for batch, tokens in self._batches(passages, rows):
                    prompts = [passages[row].prompt for row in batch]
                    exact = logits_of(models[0], tokens, prompts)
                    with rounding.AccumulateInFp32():
                        rounded = logits_of(models[1], tokens, prompts)
                    rounded = torch.lerp(exact, rounded, share)
                    scores |= {row: _pick(passages[row], exact[at], rounded[at]) for at, row in enumerate(batch)}
                    self.beat()
        return [scores[row] for row in range(len(passages))]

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

    def _batches(self, passages: Sequence[Passage], rows: list[int]) -> Iterator[tuple[list[int], Any]]:
        by_length: dict[int, list[int]] = {}
        for row in rows:
            length = max(len(passages[row].prompt) + len(passages[row].output), _shortest(self._exact.config))
            by_length.setdefault(-(-length // LENGTH_STEP) * LENGTH_STEP, []).append(row)
        budget = min(BATCH_TOKENS, BATCH_LOGITS // self._exact.config.get_text_config().vocab_size)
        for length, alike in by_length.items():
            size = max(1, budget // length)
            for batch in (alike[start : start + size] for start in range(0, len(alike), size)):
                sequences = [passages[row].prompt + passages[row].output for row in batch]
                yield (
                    batch,
                    torch.tensor([tokens + tokens[-1:] * (length - len(tokens)) for tokens in sequences]),
                )


def logits_of(model: Any, tokens: Any, prompts: Sequence[Sequence[int]]) -> Any:
    if not audio.hears(model.config.model_type):
        return model(tokens, use_cache=False).logits.float()
    clips = [audio.clip(prompt) for prompt in prompts]
    heard = checkpoints.feature_extractor(model.config)(clips, sampling_rate=audio.SAMPLING_RATE, return_tensors="pt")
    return model(heard.input_features.to(model.dtype), decoder_input_ids=tokens, use_cache=False).logits.float()


def _shortest(config: Any) -> int:
    """vLLM picks LongRoPE's table by its length limit, Transformers by the batch's padded length."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    switch: int = rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else MAX_LENGTH
    return switch + 1 if switch < MAX_LENGTH else 0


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
