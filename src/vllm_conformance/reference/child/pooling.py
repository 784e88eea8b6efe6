"""The vector that a pooling model gives for one prompt, by itself and without padding."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from vllm_conformance.core.pooling import PoolingRequest
from vllm_conformance.core.traffic import Floats
from vllm_conformance.models.child import vision

POOLINGS: dict[str, Callable[[Any], Any]] = {
    "cls": lambda states: states[0],
    "mean": lambda states: states.float().mean(0),
    "last": lambda states: states[-1],
    "tokens": lambda states: states,
}


def vector(model: Any, processor: Callable[[], Any], pooling: str, request: PoolingRequest) -> Floats:
    values = _raw(model, processor, pooling, request).float()
    if request.activated and pooling == "classify":
        values = values.softmax(-1) if len(values) > 1 else values.sigmoid()
    elif request.activated:
        values = torch.nn.functional.normalize(values, dim=-1)
    # An engine may hand the result over in its own dtype.
    result: Floats = values.to(model.dtype).float().numpy()
    return result


def _raw(model: Any, processor: Callable[[], Any], pooling: str, request: PoolingRequest) -> Any:
    inputs = {"input_ids": torch.tensor([request.prompt])}
    if request.images:
        pixels = processor()(images=vision.opened(request.images.pngs), return_tensors="pt")["pixel_values"]
        return model.get_image_features(pixels.to(model.dtype)).pooler_output[0]
    if pooling == "text-and-image":
        return model.text_projection(model.text_model(**inputs).last_hidden_state[0, -1])
    if request.second_segment is not None:
        inputs["token_type_ids"] = (torch.arange(len(request.prompt)) >= request.second_segment).long()[None]
    output = model(**inputs)
    return output.logits[0] if pooling == "classify" else POOLINGS[pooling](output.last_hidden_state[0])
