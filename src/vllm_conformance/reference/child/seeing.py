"""Shows a model its images, through the checkpoint's own processor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from vllm_conformance.models.child import vision
from vllm_conformance.reference.protocol import Picture

# These have an entry for each token, and mark the images' own.
MARKS = ("mm_token_type_ids", "token_type_ids")


def picture(processor: Any, seed: int, width: int, height: int, upper_half: Sequence[int]) -> Picture:
    png = vision.seeded_png(seed, width, height, upper_half)
    if not hasattr(processor, "image_token"):  # It embeds an image by itself, with no text around it.
        return Picture(png, (), ())
    marker = vision.marker(processor)
    tokens = _processed(processor, marker, [png])["input_ids"][0].tolist()
    return Picture(png, tuple(processor.tokenizer.encode(marker, add_special_tokens=False)), tuple(tokens))


def conversation(processor: Any, pngs: Sequence[bytes], text: str) -> tuple[int, ...]:
    parts = [*[{"type": "image"}] * len(pngs), {"type": "text", "text": text}]
    rendered = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    return tuple(_processed(processor, rendered, pngs)["input_ids"][0].tolist())


def logits_with_images(model: Any, processor: Any, tokens: Any, prompt_length: int, pngs: Sequence[bytes]) -> Any:
    inputs = dict(_processed(processor, vision.marker(processor) * len(pngs), pngs))
    del inputs["input_ids"], inputs["attention_mask"]
    is_image_token = tokens == model.config.image_token_id
    in_prompt = torch.arange(tokens.shape[1]) < prompt_length
    inputs |= {name: (is_image_token & in_prompt).long() for name in MARKS if name in inputs}
    inputs["pixel_values"] = inputs["pixel_values"].to(model.dtype)
    # The model may itself say the images' token, and Transformers would look for a feature to put there.
    size = model.get_input_embeddings().num_embeddings
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: ids[0] % size):
        return model(tokens + size * (is_image_token & ~in_prompt), use_cache=False, **inputs).logits.float()


def _processed(processor: Any, text: str, pngs: Sequence[bytes]) -> Any:
    return processor(text=[text], images=[vision.opened(pngs)], add_special_tokens=False, return_tensors="pt")
