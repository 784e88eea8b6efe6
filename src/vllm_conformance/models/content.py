"""A digest of what a model holds, which its name does not say."""

from __future__ import annotations

import contextlib
import json
from dataclasses import asdict
from pathlib import Path

from vllm_conformance.core.digests import files_digest, json_digest
from vllm_conformance.models.checkpoint import files_of
from vllm_conformance.models.recipes import Model


def content_of(model: Model) -> str:
    if model.recipe:
        # TOML has dates, and JSON has not.
        return json_digest(json.loads(json.dumps([asdict(model.recipe) | {"covers": ""}, model.lacks], default=str)))
    if (folder := Path(model.selector)).is_dir():
        return files_digest(file for file in files_of(folder) if not file.name.startswith("."))
    with contextlib.suppress(Exception):  # Loading it says why it cannot be had.
        import huggingface_hub

        # The hub's cache names the folder after the commit.
        return Path(huggingface_hub.hf_hub_download(model.selector, "config.json")).parent.name
    return "unknown"
