"""Which features meet in which engines. The rows are fixed in a file, so that case ids never change."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache

from vllm_conformance.core.documents import tomllib
from vllm_conformance.core.meetings import FEATURES, TRAFFIC_OF
from vllm_conformance.core.paths import FIXTURES
from vllm_conformance.core.subsets import apart
from vllm_conformance.planning import built_in_features as features
from vllm_conformance.planning import deployments
from vllm_conformance.planning.features import Feature, Setup
from vllm_conformance.planning.requirements import Scope

FILE = FIXTURES / "combinations.toml"
_BUILT_IN = {each.name: each for each in (vars(deployments) | vars(features)).values() if isinstance(each, Feature)}
COMBINED = {name: _BUILT_IN[name] for name in FEATURES}
# The first acts only with the second.
DEPENDS_ON = {"ep": "tp2"}
# Features and kinds of traffic that may not all be served together.
Clash = frozenset[str]


@dataclass(frozen=True)
class Lineup:
    model: str
    features: frozenset[str]

    @classmethod
    def parse(cls, text: str) -> Lineup:
        model, *names = text.split()
        return cls(model, frozenset(names))

    @property
    def variant(self) -> str:
        return ".".join(sorted(self.features))

    def __str__(self) -> str:
        return " ".join([self.model, *sorted(self.features)])


@dataclass(frozen=True)
class Array:
    # For each model, the features that it cannot be given.
    models: dict[str, list[str]]
    rows: tuple[Lineup, ...]


@cache
def array() -> Array:
    table = tomllib.loads(FILE.read_text(encoding="utf-8"))
    return Array(table["models"], tuple(map(Lineup.parse, table["rows"])))


def features_of(variant: str) -> list[Feature]:
    return [feature for name, feature in COMBINED.items() if name in variant.split(".")]


def engines_apart(names: Sequence[str], clashes: Collection[Clash]) -> list[tuple[str, ...]]:
    """A few engines in which every pair of these features meets that can.

    A feature that clashes only through its traffic stays in an engine, and is sent none.
    """
    own = {name: TRAFFIC_OF[name] for name in names if name in TRAFFIC_OF}
    # Traffic brings its feature along, so it clashes with whatever that does.
    through_traffic = [{own.get(part, part) for part in clash} for clash in clashes]
    subsets = apart([*names, *own.values()], [*clashes, *through_traffic])
    engines = (tuple(name for name in names if {name, DEPENDS_ON.get(name, name)} <= {*each}) for each in subsets)
    return list(dict.fromkeys(filter(None, engines)))


def setups() -> dict[str, Setup]:
    """By variant. The check adds the features, so that it can leave out those that a backend lacks."""
    return {
        row.variant: Setup(f"with-{row.variant}", reads_text="xgrammar" in row.features, combined=True)
        for row in array().rows
    }


def _row_in(scope: Scope) -> Lineup:
    """A model that the array does not have gets the first model's rows."""
    models = array().models
    return Lineup(
        scope.model.name if scope.model.name in models else next(iter(models)), frozenset(scope.variant.split("."))
    )


def is_a_row(scope: Scope) -> bool:
    return _row_in(scope) in array().rows
