"""What `--model` can name: a built-in recipe, a recipe file, a shrunk architecture or a real checkpoint."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from vllm_conformance.core.errors import UsageError
from vllm_conformance.core.paths import FIXTURES

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

RECIPE_FORMAT = 1
RECIPE_FIELDS = {
    "format": int,
    "model_type": str,
    "covers": str,
    "core": bool,
    "lacks": list,
    "config": dict,
    "engine": dict,
    "sensitive_to": dict,
}
LACKABLE = ("lora", "speculation", "parallel", "fp8-kv-cache")
SHRUNK = "tiny:"
HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*")


@dataclass(frozen=True)
class Recipe:
    model_type: str
    config: Mapping[str, Any] = field(default_factory=dict)
    # True if `config` describes a full-size model, to be shrunk.
    shrink: bool = False
    covers: str = ""
    # Arguments of vllm.LLM that this model is served with.
    engine: Mapping[str, Any] = field(default_factory=dict)
    # For each parameter of the mechanism, another value that must visibly change the output.
    sensitive_to: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Model:
    # Its name in case ids, and what to give `--model` to get it again.
    name: str
    selector: str
    # None for a real checkpoint, which `selector` then locates.
    recipe: Recipe | None = field(default=None, compare=False)
    core: bool = False
    lacks: tuple[str, ...] = ()


@cache
def built_in_models() -> dict[str, Model]:
    """The core models first, Llama at their head."""
    models = [replace(_read_recipe(file), selector=file.stem) for file in (FIXTURES / "models").glob("*.toml")]
    models.sort(key=lambda model: (model.name != "llama", not model.core, model.name))
    return {model.name: model for model in models}


def find_model(selector: str) -> Model:
    built_in = built_in_models()
    if selector.lower() in built_in:
        return built_in[selector.lower()]
    if selector.lower().startswith(SHRUNK):
        model_type = selector[len(SHRUNK) :].lower()
        return Model(_label(f"tiny-{model_type}"), SHRUNK + model_type, Recipe(model_type, shrink=True))
    path = Path(selector).expanduser()
    if selector and path.exists():
        model = _from_path(path.absolute())
        # Known failures of a built-in model must not cover the user's.
        return replace(model, name=f"own-{model.name}") if model.name.lower() in built_in else model
    if path.suffix.lower() not in (".toml", ".json") and HUB_ID.fullmatch(selector):
        return hub_model(selector)
    if "/" in selector or path.suffix.lower() in (".toml", ".json"):
        raise UsageError(f"model {selector!r}: there is no such file or folder")
    raise UsageError(
        f"unknown model {selector!r}; valid: {', '.join(built_in)}; or give a checkpoint's folder, "
        f"a hub id (OWNER/NAME), a recipe file, a config.json or {SHRUNK}MODEL_TYPE"
    )


def starting_point(model_type: str) -> dict[str, Any]:
    """What `tiny:MODEL_TYPE` changes in Transformers' default configuration before it shrinks that."""
    return dict(_parse(FIXTURES / "models" / "tiny" / "starting-points.toml", tomllib.loads).get(model_type, {}))


def hub_model(hub_id: str) -> Model:
    return Model(_label(hub_id.replace("/", "--")), hub_id)


def _label(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]", "_", text)


def _from_path(path: Path) -> Model:
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise UsageError(f"model {path}: the folder holds no config.json")
        return Model(_label(path.resolve().name), str(path))
    if path.suffix.lower() != ".json":
        return _read_recipe(path)
    config = _parse(path, json.loads)
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise UsageError(f"{path}: a config.json needs a model_type")
    name = path.resolve().parent.name if path.stem.lower() == "config" else path.stem
    return Model(_label(f"tiny-{name}"), str(path), Recipe(config.pop("model_type"), config, shrink=True))


def _parse(path: Path, parser: Any) -> Any:
    try:
        return parser(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UsageError(f"{path}: {error}") from error


def _read_recipe(path: Path) -> Model:
    written = _parse(path, tomllib.loads)
    table = {key.lower(): value for key, value in written.items()}
    if len(table) < len(written):
        raise UsageError(f"{path}: a field is given twice, in different letter case")
    for key, value in table.items():
        if key not in RECIPE_FIELDS:
            raise UsageError(f"{path}: unknown field {key!r}; valid: {', '.join(RECIPE_FIELDS)}")
        if not isinstance(value, RECIPE_FIELDS[key]):
            raise UsageError(f"{path}: {key} must be of type {RECIPE_FIELDS[key].__name__}")
    if table.get("format", RECIPE_FORMAT) != RECIPE_FORMAT:
        raise UsageError(f"{path}: format {table['format']} is not known to this release; upgrade the suite")
    if "model_type" not in table:
        raise UsageError(f"{path}: model_type is missing")
    lacks = tuple(str(feature).strip().lower() for feature in table.get("lacks", ()))
    if not set(lacks) <= set(LACKABLE):
        raise UsageError(f"{path}: lacks may hold only {', '.join(LACKABLE)}")
    recipe = Recipe(
        table["model_type"].strip().lower(),
        table.get("config", {}),
        covers=table.get("covers", ""),
        engine=table.get("engine", {}),
        sensitive_to=table.get("sensitive_to", {}),
    )
    return Model(_label(path.stem), str(path), recipe, table.get("core", False), lacks)
