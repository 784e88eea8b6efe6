"""What a model is given for a request's prompt tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


def engine_prompt(tokens: Sequence[int], config: Any) -> dict[str, Any]:
    return {"prompt_token_ids": list(tokens)}
