"""What an expression may hold once the model is wrapped. Anything irrelevant is the empty set."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from .index import AnyClass
from .rules import is_named_like_a_layer_list, is_named_like_a_module
from .sources import Class, Function


@dataclass(frozen=True)
class Instance:
    """An object that keeps its class. Wrapping does not descend into a `sheltered` one."""

    cls: Class
    sheltered: bool = False


@dataclass(frozen=True)
class Layer:
    """A wrapped child of a `ModuleList`. One inside this rank's bounds is never a pipeline placeholder."""

    classes: frozenset[Class] = frozenset()
    on_this_rank: bool = False


@dataclass(frozen=True)
class NormOrEmbedding:
    """A module that is wrapped for its class, outside any list."""

    cls: AnyClass


@dataclass(frozen=True)
class Unknown:
    """Part of the model whose construction is out of sight."""

    named_like_layers: bool = False
    named_like_a_module: bool = False

    @staticmethod
    def named(attribute: str) -> Unknown:
        return Unknown(is_named_like_a_layer_list(attribute), is_named_like_a_module(attribute))


@dataclass(frozen=True)
class ClassOf:
    """The class of a wrapped module, or with `is_name` a string made from it."""

    subject: Layer | NormOrEmbedding | Unknown
    is_name: bool = False


@dataclass(frozen=True)
class Many:
    items: Value


@dataclass(frozen=True)
class Keyed:
    items: Value


@dataclass(frozen=True)
class Row:
    """A tuple whose positions are told apart."""

    columns: tuple[Value, ...]


@dataclass(frozen=True)
class PipelineBound:
    """`start_layer`, `end_layer` or an index between them."""


@dataclass(frozen=True)
class Closure:
    """A function, with its leading arguments and enclosing variables."""

    function: Function
    leading: tuple[Value, ...] = ()
    captured: frozenset[tuple[str, Value]] = frozenset()


Part = Instance | Layer | NormOrEmbedding | Unknown | ClassOf | Many | Keyed | Row | PipelineBound | Closure
Value = frozenset[Part]
Wrappable = Layer | NormOrEmbedding | Unknown
NOTHING: Value = frozenset()


def just(part: Part) -> Value:
    return frozenset([part])


def union(values: Iterable[Value]) -> Value:
    return NOTHING.union(*values)


def many(items: Value) -> Value:
    return just(Many(items)) if items else NOTHING


def keyed(items: Value) -> Value:
    return just(Keyed(items)) if items else NOTHING


def row(*columns: Value) -> Value:
    return just(Row(columns)) if any(columns) else NOTHING


def items_of(value: Value) -> Value:
    """What iterating over the value yields."""
    items: set[Part] = set()
    for part in value:
        if isinstance(part, Many):
            items |= part.items
        elif isinstance(part, Row):
            items |= union(part.columns)
        elif isinstance(part, Unknown) and part.named_like_layers:
            items.add(Layer())
    return frozenset(items)


def entries_of(value: Value) -> Value:
    """What a subscript of the value yields."""
    return items_of(value) | union(part.items for part in value if isinstance(part, Keyed))


def column_of(value: Value, position: int) -> Value:
    return union(
        part.columns[position]
        if isinstance(part, Row) and -len(part.columns) <= position < len(part.columns)
        else entries_of(just(part))
        for part in value
    )


def on_this_rank(items: Value) -> Value:
    return frozenset(Layer(part.classes, True) if isinstance(part, Layer) else part for part in items)


def class_of(value: Value, *, is_name: bool = False) -> Value:
    return frozenset(ClassOf(part, is_name) for part in value if isinstance(part, Wrappable))


def class_names_in(value: Value) -> Value:
    return frozenset(ClassOf(part.subject, True) for part in value if isinstance(part, ClassOf))


def unwrapped(value: Value) -> Value:
    return frozenset(part for part in value if not isinstance(part, Wrappable))


def can_reach_a_wrapper(value: Value) -> bool:
    """Whether a call that is given the value is worth following. Most are given weights and settings."""
    return any(map(_can_reach_a_wrapper, value))


def _can_reach_a_wrapper(part: Part) -> bool:
    match part:
        case Instance():
            return not part.sheltered
        case Unknown():
            return part.named_like_layers or part.named_like_a_module
        case Many() | Keyed():
            return can_reach_a_wrapper(part.items)
        case Row():
            return can_reach_a_wrapper(union(part.columns))
    return not isinstance(part, PipelineBound)
