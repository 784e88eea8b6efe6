"""What `--model` can name: a built-in recipe, a recipe file, a shrunk architecture or a real checkpoint."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from vllm_conformance.core.documents import shallow, tomllib
from vllm_conformance.core.errors import UsageError
from vllm_conformance.core.paths import FIXTURES
from vllm_conformance.core.tables import merged
from vllm_conformance.models.kinds import kinds_of
from vllm_conformance.models.recipes import Model, Recipe, label, parse, read_recipe

SHRUNK = "tiny:"
WEIGHT_FILES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".ckpt", ".onnx")
HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*")


@cache
def built_in_models() -> dict[str, Model]:
    """Llama first."""
    models = [replace(read_recipe(file), selector=file.stem) for file in (FIXTURES / "models").glob("*.toml")]
    models.sort(key=lambda model: (model.name != "llama", bool(model.kinds), model.name))
    named = {model.name: model for model in models}
    for base, variants in parse(FIXTURES / "models" / "tiny" / "settings.toml", tomllib.loads).items():
        named |= {f"{base}.{name}": _moved(named[base], name, settings) for name, settings in variants.items()}
    return named


def _moved(base: Model, suffix: str, settings: Mapping[str, Any]) -> Model:
    assert base.recipe
    name = f"{base.name}.{suffix}"
    recipe = replace(base.recipe, config=merged(base.recipe.config, settings), sensitive_to={})
    return Model(name, name, recipe, lacks=base.lacks, moves_settings=True)


def is_built_in(model: Model) -> bool:
    """A user's own model may have a built-in one's name."""
    return built_in_models().get(model.name) == model


def find_model(selector: str) -> Model:
    built_in = built_in_models()
    if selector.lower() in built_in:
        return built_in[selector.lower()]
    if selector.lower().startswith(SHRUNK):
        model_type = selector[len(SHRUNK) :].lower()
        recipe = Recipe(model_type, shrink=True, engine=starting_engine(model_type))
        return Model(label(f"tiny-{model_type}"), SHRUNK + model_type, recipe)
    if re.match(r"https?://", selector, re.IGNORECASE):
        raise UsageError("--model takes no URL; give a server's to --endpoint, and name its checkpoint with --model")
    path = Path(selector).expanduser()
    if selector and path.exists():
        model = _from_path(path.absolute())
        # Known failures of a built-in model must not cover the user's.
        return replace(model, name=f"own-{model.name}") if model.name.lower() in built_in else model
    if path.suffix.lower() not in (".toml", ".json") and HUB_ID.fullmatch(selector):
        return replace(hub_model(selector), kinds=kinds_of(selector))
    if "/" in selector or path.suffix.lower() in (".toml", ".json"):
        raise UsageError(f"model {selector!r}: there is no such file or folder")
    recipes = ", ".join(name for name, model in built_in.items() if not model.moves_settings)
    raise UsageError(
        f"unknown model {selector!r}; valid: {recipes}; or give a checkpoint's folder, "
        f"a hub id (OWNER/NAME), a recipe file, a config.json, {SHRUNK}MODEL_TYPE, an architecture's name or all"
    )


def starting_point(model_type: str) -> dict[str, Any]:
    """What `tiny:MODEL_TYPE` changes in Transformers' default configuration before it shrinks that."""
    return dict(_starting_points().get(model_type, {}))


def starting_engine(model_type: str) -> dict[str, Any]:
    return dict(_starting_points()["engine"].get(model_type, {}))


def guesses() -> dict[str, Any]:
    return dict(parse(FIXTURES / "models" / "tiny" / "guesses.toml", tomllib.loads))


@cache
def _starting_points() -> dict[str, Any]:
    return dict(parse(FIXTURES / "models" / "tiny" / "starting-points.toml", tomllib.loads))


def hub_model(hub_id: str) -> Model:
    return Model(label(hub_id.replace("/", "--")), hub_id)


def _from_path(path: Path) -> Model:
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise UsageError(f"model {path}: the folder holds no config.json")
        return Model(label(path.resolve().name), str(path), kinds=kinds_of(str(path)))
    if path.suffix.lower() in WEIGHT_FILES:
        raise UsageError(
            f"{path} holds weights; give --model the folder that has them and their config.json, {path.parent}"
        )
    if path.suffix.lower() != ".json":
        return read_recipe(path)
    config = parse(path, lambda text: shallow(json.loads(text)))
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise UsageError(f"{path}: a config.json needs a model_type")
    name = path.resolve().parent.name if path.stem.lower() == "config" else path.stem
    return Model(label(f"tiny-{name}"), str(path), Recipe(config.pop("model_type"), config, shrink=True))
