"""Which features meet in which engines. The rows are fixed in a file, so that case ids never change."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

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
SPECULATION = frozenset({"draft", "eagle", "ngram"})
# Two stages of two ranks take four devices, and `parallel` has them.
EXCLUSIVE = (SPECULATION, frozenset({"tp2", "pp2"}))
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
    # Each addition of features or models appends a list of rows to both.
    pairs: list[list[Lineup]]
    triples: list[list[Lineup]]

    def rows(self, profile: str) -> list[Lineup]:
        return [row for rows in (*self.pairs, *(self.triples if profile == "release" else ())) for row in rows]


@cache
def array(file: Path = FILE) -> Array:
    table = tomllib.loads(file.read_text(encoding="utf-8"))
    additions = table.get("addition", [])
    pairs, triples = ([list(map(Lineup.parse, each[key])) for each in additions] for key in ("pairs", "triples"))
    return Array(table["models"], pairs, triples)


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
        for row in array().rows("release")
    }


def _row_in(scope: Scope) -> Lineup:
    """A model that the array does not have gets the first model's rows."""
    models = array().models
    return Lineup(
        scope.model.name if scope.model.name in models else next(iter(models)), frozenset(scope.variant.split("."))
    )


@cache
def _rows_of(profile: str) -> frozenset[Lineup]:
    return frozenset(array().rows(profile))


def is_planned(scope: Scope) -> bool:
    return _row_in(scope) in _rows_of(scope.profile)


@cache
def _rows_by_mode(modes: tuple[str, ...], plainest: str) -> dict[str, set[Lineup]]:
    """Each mode gets enough rows to meet every feature. The other rows boot in the plainest mode, which is quickest."""
    chosen: dict[str, set[Lineup]] = {mode: set() for mode in modes}
    for rows in array().pairs:
        unused = list(rows)
        for mode in sorted(modes, key=lambda mode: mode == plainest):
            chosen[mode] |= set(unused) if mode == plainest else set()
            unmet = {name for row in rows for name in row.features} - {
                name for row in chosen[mode] for name in row.features
            }
            while unmet:
                best = max([*unused, *rows], key=lambda row: len(row.features & unmet))
                chosen[mode].add(best)
                unmet -= best.features
                unused = [row for row in unused if row != best]
    return chosen


def is_planned_in_mode(scope: Scope) -> bool:
    backend, row = scope.backend, _row_in(scope)
    if scope.mode.variant:
        return False
    if scope.profile == "release":
        return scope.in_plainest_mode or row in _rows_of("standard")
    modes = tuple(mode.name for mode in backend.modes)
    return row in _rows_by_mode(modes, backend.baseline or backend.default_mode)[scope.mode.name]
