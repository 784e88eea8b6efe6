"""How Python's built-in functions and containers pass values along."""

from .values import (
    NOTHING,
    Keyed,
    PipelineBound,
    Value,
    class_names_in,
    class_of,
    entries_of,
    items_of,
    just,
    keyed,
    many,
    on_this_rank,
    row,
    union,
)

BOUND = just(PipelineBound())


def through_function(name: str, arguments: list[Value]) -> Value:
    if not arguments:
        return NOTHING
    first, last = arguments[0], arguments[-1]
    match name:
        case "type":
            return class_of(first)
        case "str" | "repr":
            return class_names_in(first)
        case "cast":
            return last
        case "list" | "tuple" | "set" | "frozenset" | "sorted" | "reversed" | "iter" | "cycle" | "tqdm":
            return many(items_of(first))
        case "filter" | "filterfalse" | "takewhile" | "dropwhile":
            return many(items_of(last))
        case "islice":
            return many(on_this_rank(items_of(first)) if arguments[1:3] == [BOUND] * 2 else items_of(first))
        case "range":
            return many(BOUND) if arguments[:2] == [BOUND] * 2 else NOTHING
        case "enumerate":
            return many(row(NOTHING, items_of(first)))
        case "zip" | "zip_longest" | "product":
            return many(row(*map(items_of, arguments)))
        case "pairwise":
            return many(row(items_of(first), items_of(first)))
        case "chain":
            return many(items_of(union(arguments)))
        case "from_iterable":
            return many(items_of(items_of(first)))
        case "next":
            return items_of(first)
    return NOTHING


def through_method(receiver: Value, name: str) -> Value:
    match name:
        case "_get_name":
            return class_of(receiver, is_name=True)
        case "values" | "children":
            return many(entries_of(receiver))
        case "items" | "named_children":
            return many(row(NOTHING, entries_of(receiver)))
        case "get" | "pop":
            return entries_of(receiver)
        case "copy":
            return many(items_of(receiver)) | keyed(union(p.items for p in receiver if isinstance(p, Keyed)))
    return class_names_in(receiver)
