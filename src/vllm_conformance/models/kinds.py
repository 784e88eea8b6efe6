"""What kind of model a real checkpoint holds. The plan follows from it, so it is read before any weight is."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import Any, Literal

Kind = Literal["quantized", "vision", "pooling", "unreferenced"]
# A folder with this file was saved by Sentence Transformers.
MODULES = "modules.json"
GENERATING = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel", "ChatModel")


def kinds_of(selector: str) -> frozenset[Kind]:
    """Empty for a text generator, and for a checkpoint that cannot be read; loading that one says why."""
    config = _read(selector, "config.json")
    if not isinstance(config, dict):
        return frozenset()
    architecture = str(next(iter(config.get("architectures") or ()), GENERATING[0]))
    # A model with code of its own may give a generator any name.
    generates = architecture.endswith(GENERATING) or "AutoModelForCausalLM" in (config.get("auto_map") or ())
    pools = not generates or _read(selector, MODULES) is not None
    found: dict[Kind, object] = {
        "quantized": config.get("quantization_config"),
        "vision": config.get("vision_config") and not pools,
        "pooling": pools,
    }
    return frozenset(kind for kind, holds in found.items() if holds)


def _read(selector: str, name: str) -> Any:
    with contextlib.suppress(Exception):
        if Path(selector).is_dir():
            return json.loads(Path(selector, name).read_bytes())
        import huggingface_hub

        return json.loads(Path(huggingface_hub.hf_hub_download(selector, name)).read_bytes())
    return None
