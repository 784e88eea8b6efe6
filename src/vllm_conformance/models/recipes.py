"""A model as a run names it, and the recipe file that a tiny one is built from."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec

from vllm_conformance.core.documents import TOO_DEEP, shallow, tomllib, typed_table
from vllm_conformance.core.errors import UsageError
from vllm_conformance.core.spelling import require_known
from vllm_conformance.models.kinds import Kind
from vllm_conformance.models.schemes import SCHEMES

FORMAT = 1
MAX_FILE_BYTES = 4 << 20
# A tiny model that must take more tokens than this is built so that distant ones matter.
FAR_FROM = 1024
POOLINGS = ("cls", "mean", "last", "tokens", "classify", "text-and-image")
# The `load_format` of a model without a checkpoint.
SEEDED_WEIGHTS = "seeded"
LACKABLE = ("lora", "speculation", "parallel", "fp8-kv-cache")
# A recipe of format 1 may have these keys. They placed a built-in model in the profiles, which now say that themselves.
OF_PROFILES = ("core", "focused", "meant_for")
_Text = Annotated[str, msgspec.Meta(description="of type str, in quotes")]
_Switch = Annotated[bool, msgspec.Meta(description="of type bool, true or false")]
_Table = Annotated[dict[str, Any], msgspec.Meta(description="of type dict, such as { name = 1 }")]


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
    # Variables that this model is served with.
    env: Mapping[str, str] = field(default_factory=dict)
    # Keys that real checkpoints carry and that Transformers' class does not declare.
    extra_config: Mapping[str, Any] = field(default_factory=dict)
    # One of SCHEMES, and one of POOLINGS.
    quantization: str = ""
    pooling: str = ""
    # The last router reads the whole hidden state, and so may nearly tie.
    routes_by_context: bool = False
    # The checkpoint has a head of its own, though its configuration says that it is tied.
    own_head: bool = False
    # The name under which vLLM registers it, if it was built for that and not from a file.
    architecture: str = ""
    # False if Transformers has no such model. `config` is then the whole configuration, and vLLM makes the weights.
    has_reference: bool = True
    # Its configuration was guessed, or has towers that were cut down blindly. vLLM may well not take it.
    is_rough: bool = False
    # It is shown images, though it was shrunk.
    keeps_eyes: bool = False

    @property
    def has_processor(self) -> bool:
        return self.keeps_eyes or ("vision_config" in self.config and not self.shrink)

    @property
    def kinds(self) -> frozenset[Kind]:
        sees = self.has_processor and not self.pooling
        found: dict[Kind, object] = {"quantized": self.quantization, "vision": sees, "pooling": self.pooling}
        found["unreferenced"] = not self.has_reference
        return frozenset(kind for kind, holds in found.items() if holds)


@dataclass(frozen=True)
class Model:
    # Its name in case ids, and what to give `--model` to get it again.
    name: str
    selector: str
    # None for a real checkpoint, which `selector` then locates.
    recipe: Recipe | None = field(default=None, compare=False)
    lacks: tuple[str, ...] = ()

    # An engine may need a tiny model to take this many tokens, or to have a tokenizer for real text.
    length: int = 0
    reads_text: bool = False
    # Changes to its configuration that the engine is asked to make, and so the reference too.
    overrides: Mapping[str, Any] = field(default_factory=dict, hash=False)
    # The least vocabulary that the backend can warm up with.
    vocabulary: int = 0
    kinds: frozenset[Kind] = field(default=frozenset(), compare=False)
    # It is a built-in recipe with settings moved, each of which vLLM must follow or refuse.
    moves_settings: bool = False
    # An engine with a drafter needs a tiny model whose next token depends mostly on its last.
    predictable: bool = False


class RecipeFile(msgspec.Struct):
    model_type: _Text
    format: int = FORMAT
    covers: _Text = ""
    lacks: Annotated[list[str], msgspec.Meta(description='of type list, such as ["lora"]')] = []
    config: _Table = {}
    engine: _Table = {}
    sensitive_to: _Table = {}
    env: Annotated[dict[str, str | int | bool], msgspec.Meta(description='a table such as { NAME = "1" }')] = {}
    extra_config: _Table = {}
    quantization: _Text = ""
    pooling: _Text = ""
    routes_by_context: _Switch = False
    own_head: _Switch = False


def label(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]", "_", text)


def parse(path: Path, parser: Callable[[str], Any]) -> Any:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"larger than the limit for a recipe or a config.json, {MAX_FILE_BYTES >> 20} MiB")
        return parser(path.read_text(encoding="utf-8-sig"))
    except RecursionError:
        raise UsageError(f"{path}: {TOO_DEEP}") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"{path}: {error}") from error


def read_recipe(path: Path) -> Model:
    file: RecipeFile = parse(path, _recipe_file)
    recipe = Recipe(
        file.model_type.strip().lower(),
        file.config,
        covers=file.covers,
        engine=file.engine,
        sensitive_to=file.sensitive_to,
        env={name: str(value).lower() if isinstance(value, bool) else str(value) for name, value in file.env.items()},
        extra_config=file.extra_config,
        quantization=file.quantization,
        pooling=file.pooling,
        routes_by_context=file.routes_by_context,
        own_head=file.own_head,
    )
    return Model(label(path.stem), str(path), recipe, tuple(file.lacks), kinds=recipe.kinds)


def _recipe_file(text: str) -> RecipeFile:
    table = shallow(tomllib.loads(text))
    # The version first: a newer file's other fields are not typos.
    for key, value in table.items():
        if key.lower() == "format" and value != FORMAT:
            raise ValueError(f"format {value!r} is not known to this release; upgrade the suite")
    file = typed_table({key: value for key, value in table.items() if key.lower() not in OF_PROFILES}, RecipeFile)
    file.lacks = [feature.strip().lower() for feature in file.lacks]
    if not set(file.lacks) <= set(LACKABLE):
        raise ValueError(f"lacks may hold only {', '.join(LACKABLE)}")
    file.quantization, file.pooling = file.quantization.strip().lower(), file.pooling.strip().lower()
    require_known("quantization", filter(None, [file.quantization]), SCHEMES)
    require_known("pooling", filter(None, [file.pooling]), POOLINGS)
    if unfit := [name for name, value in file.env.items() if not name.isidentifier() or "\0" in str(value)]:
        raise ValueError(f"env cannot set {unfit[0]!r} so")
    return file
