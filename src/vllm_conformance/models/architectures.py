"""An architecture that the installed vLLM registers, and the tiny model that stands for it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from vllm_conformance.models.catalogue import starting_engine
from vllm_conformance.models.recipes import Model, Recipe, label


@dataclass(frozen=True)
class Architecture:
    name: str
    # "module:Class". Several names may share one.
    implementation: str
    is_from_plugin: bool = False
    has_code_per_vendor: bool = False
    has_towers: bool = False
    # Of the configuration that its tiny model starts from; empty if it has no model of its own.
    model_type: str = ""
    pooling: str = ""
    # The suite has a processor that can show it images.
    sees: bool = False
    # Where Transformers has no such model: its whole configuration, already shrunk.
    guessed_config: dict[str, Any] = field(default_factory=dict)
    # Without a model of its own: the model that runs its code, or else why none does.
    served_by: str = ""
    why_not: str = ""

    @property
    def model(self) -> Model:
        recipe = Recipe(
            self.model_type,
            self.guessed_config,
            shrink=True,
            engine=starting_engine(self.model_type),
            pooling=self.pooling,
            architecture=self.name,
            has_reference=not self.guessed_config,
            is_rough=self.has_towers or bool(self.guessed_config),
            keeps_eyes=self.sees,
        )
        return Model(label(self.name), self.name, recipe, kinds=recipe.kinds)

    @property
    def coverage(self) -> str:
        if self.guessed_config:
            return "held to itself, as Transformers has no such model"
        if self.model_type:
            return "held to Transformers" + (", on text alone" if self.has_towers and not self.sees else "")
        return f"its code is run by {self.served_by}" if self.served_by else f"not covered: {self.why_not}"
