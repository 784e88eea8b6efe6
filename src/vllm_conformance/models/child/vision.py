"""Seeded images, and the processors and special tokens of tiny vision models."""

from __future__ import annotations

import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import transformers
from PIL import Image

from vllm_conformance.core.errors import UsageError

# No patch size is a multiple of this, so that each patch differs inside and from its neighbours.
SQUARE = 5


def seeded_png(seed: int, width: int, height: int, upper_half: Sequence[int] = ()) -> bytes:
    """The upper half may be given one colour, as RGB or as RGBA."""
    squares = np.random.default_rng(seed).integers(0, 256, (-(-height // SQUARE), -(-width // SQUARE), 3), np.uint8)
    # A colour of its own, or an average over patches would be the same for every image.
    pixels = (squares // 2 + squares[0, 0] // 2).repeat(SQUARE, 0).repeat(SQUARE, 1)[:height, :width]
    if upper_half:
        pixels = np.dstack([pixels, np.full((height, width), 255, np.uint8)])[..., : len(upper_half)]
        pixels[: height // 2] = upper_half
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def opened(pngs: Sequence[bytes]) -> list[Any]:
    return [Image.open(io.BytesIO(png)).convert("RGB") for png in pngs]


def marker(processor: Any) -> str:
    """What a user writes in a prompt for one image."""
    token = str(getattr(processor, "boi_token", None) or processor.image_token)
    return f"<|vision_start|>{token}<|vision_end|>" if token == "<|image_pad|>" else token


def _square(side: int) -> Any:
    return transformers.CLIPImageProcessor(size={"shortest_edge": side}, crop_size={"height": side, "width": side})


def _llava(config: Any, tokenizer: Any) -> Any:
    return transformers.LlavaProcessor(
        _square(config.vision_config.image_size),
        tokenizer,
        patch_size=config.vision_config.patch_size,
        vision_feature_select_strategy=config.vision_feature_select_strategy,
        num_additional_image_tokens=1,
    )


def _qwen(generation: str, config: Any, tokenizer: Any) -> Any:
    patch = config.vision_config.patch_size
    merged = (patch * config.vision_config.spatial_merge_size) ** 2
    cut = {"size": {"shortest_edge": merged, "longest_edge": 64 * merged}, "patch_size": patch}
    videos = transformers.Qwen3VLVideoProcessor if generation == "3" else transformers.Qwen2VLVideoProcessor
    processor = getattr(transformers, f"Qwen{generation}VLProcessor")
    return processor(transformers.Qwen2VLImageProcessor(**cut), tokenizer, videos(**cut))


def _idefics(config: Any, tokenizer: Any) -> Any:
    side, patch = config.vision_config.image_size, config.vision_config.patch_size
    tiles = transformers.Idefics3ImageProcessor(size={"longest_edge": 2 * side}, max_image_size={"longest_edge": side})
    return transformers.Idefics3Processor(tiles, tokenizer, image_seq_len=(side // patch // config.scale_factor) ** 2)


def _clip(config: Any, tokenizer: Any) -> Any:
    return transformers.CLIPProcessor(_square(config.vision_config.image_size), tokenizer)


@dataclass(frozen=True)
class Design:
    processor: Callable[[Any, Any], Any]
    # Each special token, with the key of the configuration that holds its id, if one does.
    tokens: Mapping[str, str]


QWEN_TOKENS = {
    "<|vision_start|>": "vision_start_token_id",
    "<|vision_end|>": "vision_end_token_id",
    "<|image_pad|>": "image_token_id",
    "<|video_pad|>": "video_token_id",
}
DESIGNS = {
    "llava": Design(_llava, {"<image>": "image_token_index"}),
    "qwen2_vl": Design(partial(_qwen, "2"), QWEN_TOKENS),
    "qwen2_5_vl": Design(partial(_qwen, "2_5_"), QWEN_TOKENS),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), Design(partial(_qwen, "3"), QWEN_TOKENS)),
    "idefics3": Design(
        _idefics,
        {
            "<image>": "image_token_id",
            **dict.fromkeys(("<fake_token_around_image>", "<global-img>", "<end_of_utterance>"), ""),
            **{f"<row_{row}_col_{column}>": "" for row in (1, 2) for column in (1, 2)},
        },
    ),
    "clip": Design(_clip, {}),
}


def design_of(config: Any) -> Design:
    if config.model_type not in DESIGNS:
        raise UsageError(f"the suite builds no tiny {config.model_type} that sees; it builds {', '.join(DESIGNS)}")
    return DESIGNS[config.model_type]


def number_tokens(config: Any) -> None:
    """The special tokens end the vocabulary."""
    tokens = design_of(config).tokens
    for token, key in enumerate(tokens.values(), start=config.get_text_config().vocab_size - len(tokens)):
        if key:
            setattr(config, key, token)


def processor_for(config: Any, tokenizer: Any) -> Any:
    design = design_of(config)
    tokenizer.add_special_tokens({"additional_special_tokens": list(design.tokens)})
    processor = design.processor(config, tokenizer)
    if design.tokens:
        processor.chat_template = (
            "<s>{% for message in messages %}<|{{ message.role }}|>{% if message['content'] is string %}"
            "{{ message['content'] }}{% else %}{% for part in message['content'] %}{% if part['type'] == 'text' %}"
            "{{ part['text'] }}{% else %}" + marker(processor) + "{% endif %}{% endfor %}{% endif %}</s>{% endfor %}"
            "{% if add_generation_prompt %}<|assistant|>{% endif %}"
        )
    return processor
