"""Tasks: what a kind of model is asked, and how Transformers computes the answer that the engine is held to.

A check sends token prompts whatever the model. The task adds what else the model needs, the same for both parties.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES

from vllm_conformance.models import audio
from vllm_conformance.models.checkpoint import TEXT_ONLY

AUDIO_POSITIONS_PER_SECOND = 50


class Task:
    name: str
    # The name of the Transformers class that loads the reference.
    auto_class: str
    # vLLM's name for it, if it is served by the pooling runner.
    pooling_task = ""

    def engine_prompt(self, tokens: Sequence[int]) -> dict[str, Any]:
        return {"prompt_token_ids": list(tokens)}

    def reference_logits(self, model: Any, tokens: Any, prompts: Sequence[Sequence[int]]) -> Any:
        """In fp32, for a batch of `tokens`, each row of which starts with its prompt."""
        inputs = {}
        if getattr(model.config, "prefix_lm", False):  # Its prompt attends both ways.
            lengths = tokens.new_tensor([len(prompt) for prompt in prompts])
            inputs["token_type_ids"] = (tokens.new_ones(tokens.shape).cumsum(1) <= lengths[:, None]).long()
        return model(tokens, use_cache=False, **inputs).logits.float()

    def save_processor(self, config: Any, folder: Path) -> None:
        """Write what a tiny checkpoint needs beside its tokenizer."""


class Generation(Task):
    name = "generation"
    auto_class = "AutoModelForCausalLM"


class GenerationFromImages(Task):
    name = "generation from images"
    auto_class = "AutoModelForImageTextToText"


class GenerationWithoutTowers(Task):
    """A model that could see or hear is asked only about text."""

    name = TEXT_ONLY
    auto_class = "AutoModelForMultimodalLM"


class Embedding(Task):
    name = "embedding"
    auto_class = "AutoModel"
    pooling_task = "embed"


class TokenEmbedding(Embedding):
    name = "token embedding"
    pooling_task = "token_embed"


class Classification(Task):
    name = "classification"
    auto_class = "AutoModelForSequenceClassification"
    pooling_task = "classify"


class Transcription(Task):
    name = "transcription"
    auto_class = "AutoModelForSpeechSeq2Seq"

    def engine_prompt(self, tokens: Sequence[int]) -> dict[str, Any]:
        sound = {"audio": (audio.clip(tokens), audio.SAMPLING_RATE)}
        text = super().engine_prompt(tokens)
        return {"encoder_prompt": {"prompt": "", "multi_modal_data": sound}, "decoder_prompt": text}

    def reference_logits(self, model: Any, tokens: Any, prompts: Sequence[Sequence[int]]) -> Any:
        clips = [audio.clip(prompt) for prompt in prompts]
        heard = self._extractor(model.config)(clips, sampling_rate=audio.SAMPLING_RATE, return_tensors="pt")
        return model(heard.input_features.to(model.dtype), decoder_input_ids=tokens, use_cache=False).logits.float()

    def save_processor(self, config: Any, folder: Path) -> None:
        self._extractor(config).save_pretrained(folder)

    def _extractor(self, config: Any) -> Any:
        seconds = config.max_source_positions // AUDIO_POSITIONS_PER_SECOND
        return transformers.WhisperFeatureExtractor(feature_size=config.num_mel_bins, chunk_length=seconds)


TASKS: dict[str, Task] = {
    kind.name: kind()
    for kind in (
        Generation,
        GenerationFromImages,
        GenerationWithoutTowers,
        Transcription,
        Embedding,
        TokenEmbedding,
        Classification,
    )
}


def task_for(config: Any, kinds: Collection[str] = (), pooling: str = "") -> Task:
    if pooling:
        return TASKS[{"tokens": TokenEmbedding.name, "classify": Classification.name}.get(pooling, Embedding.name)]
    if "vision" in kinds:
        return TASKS[GenerationFromImages.name]
    if config.model_type == "whisper":
        return TASKS[Transcription.name]
    has_towers = config.model_type in MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES or "unreferenced" in kinds
    return TASKS[TEXT_ONLY if has_towers and config.get_text_config() is not config else Generation.name]
