"""What a model is given for a request's prompt tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from vllm_conformance.models.child import audio


def engine_prompt(tokens: Sequence[int], config: Any) -> dict[str, Any]:
    text = {"prompt_token_ids": list(tokens)}
    if not audio.hears(config.model_type):
        return text
    # vLLM puts the start token before any prompt that lacks it, which would shift every position.
    config.decoder_start_token_id = tokens[0]
    sound = {"audio": (audio.clip(tokens), audio.SAMPLING_RATE)}
    return {"encoder_prompt": {"prompt": "", "multi_modal_data": sound}, "decoder_prompt": text}
