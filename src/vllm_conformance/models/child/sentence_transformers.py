"""How a checkpoint pools, in the files that Sentence Transformers saves."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from vllm_conformance.core.errors import UsageError
from vllm_conformance.models.kinds import MODULES

MODES = {"cls": "pooling_mode_cls_token", "mean": "pooling_mode_mean_tokens", "last": "pooling_mode_lasttoken"}
FOLLOWED_MODULES = ("Transformer", "Pooling", "Normalize")


def write_pooling(folder: Path, pooling: str, width: int) -> None:
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{name}"}
        for index, (name, path) in enumerate(paths.items())
    ]
    (folder / MODULES).write_text(json.dumps(modules))
    (folder / paths["Pooling"]).mkdir()
    modes = {key: mode == pooling for mode, key in MODES.items()}
    (folder / paths["Pooling"] / "config.json").write_text(json.dumps({"word_embedding_dimension": width, **modes}))


def read_pooling(folder: Path) -> str | None:
    modules = {module["type"].rpartition(".")[2]: module["path"] for module in _read(folder / MODULES) or ()}
    if others := modules.keys() - FOLLOWED_MODULES:
        raise UsageError(f"the suite cannot judge {folder}, as the reference does not follow its {min(others)} module")
    if "Pooling" not in modules:
        return None
    stated = _read(folder / modules["Pooling"] / "config.json")
    chosen = {key for key, value in stated.items() if key.startswith("pooling_mode_") and value is True}
    for mode, key in MODES.items():
        if chosen == {key} or key.removeprefix("pooling_mode_").partition("_")[0] == stated.get("pooling_mode"):
            return mode
    raise UsageError(f"the suite cannot judge {folder}, as it pools by none of {', '.join(MODES)}")


def stated_length(folder: Path) -> int | None:
    """vLLM holds such a model to this, however many positions it has."""
    length: int | None = (_read(folder / "sentence_bert_config.json") or {}).get("max_seq_length")
    return length


def _read(file: Path) -> Any:
    return json.loads(file.read_bytes()) if file.exists() else None
