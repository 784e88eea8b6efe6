"""Read constructors to learn what each attribute holds, and which classes wrapping reaches."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from .index import AnyClass, External, Index, Symbol, is_from_torch, name_of
from .rules import LAYER_LIST_FACTORY, NEVER_A_LAYER
from .sources import Class, Constant, Function, Module
from .syntax import FunctionNode, last_name, positional_names, statements, string_of
from .values import (
    NOTHING,
    Instance,
    Keyed,
    Layer,
    Many,
    NormOrEmbedding,
    Unknown,
    Value,
    column_of,
    items_of,
    just,
    keyed,
    many,
    row,
    union,
)

_UNKNOWN = just(Unknown())
_ADDS_A_CHILD = ("append", "extend", "insert", "add_module", "register_module")


@dataclass(frozen=True)
class _Source:
    """An expression assigned to a name; `position` picks from it where the assignment unpacks."""

    node: ast.expr | FunctionNode
    scope: Function | Module
    position: int | None = None

    @property
    def module(self) -> Module:
        return self.scope.module if isinstance(self.scope, Function) else self.scope

    def at(self, node: ast.expr) -> "_Source":
        return _Source(node, self.scope)


@dataclass
class _Bindings:
    """A function's assignments, in no order. Keys are `name` and `self.name`."""

    assigned: dict[str, list[_Source]]
    appended: dict[str, list[_Source]]
    returned: list[_Source]


class Construction:
    def __init__(self, index: Index) -> None:
        self._index = index
        self._bindings_cache: dict[Function, _Bindings] = {}
        self._stores_cache: dict[Class, _Bindings] = {}
        self._built_cache: dict[_Source, Value] = {}
        self._attributes_cache: dict[Class, dict[str, Value]] = {}
        self.too_deep: set[Module] = set()
        self.sheltered = self._sheltered_classes()

    def attributes(self, cls: Class) -> dict[str, Value]:
        """What the class and its ancestors assign to `self`, as it stands after wrapping."""
        if cls not in self._attributes_cache:
            stores = [self._stores(each) for each in self._index.lineage(cls) if isinstance(each, Class)]
            values: dict[str, Value] = defaultdict(frozenset)
            for store in stores:
                for key, sources in store.assigned.items():
                    values[key] |= self._filled(sources, store.appended.get(key, []))
            self._attributes_cache[cls] = {
                key.removeprefix("self."): _named(value, key.removeprefix("self.")) for key, value in values.items()
            }
        return self._attributes_cache[cls]

    def _sheltered_classes(self) -> set[Class]:
        """The classes that only ever live inside a wrapped layer."""
        holders: dict[Class, set[Class]] = defaultdict(set)
        subclasses: dict[Class, set[Class]] = defaultdict(set)
        listed: set[Class] = set()
        for module in self._index.model_modules:
            try:
                for cls in module.definitions.classes:
                    for ancestor in self._index.lineage(cls)[1:]:
                        if isinstance(ancestor, Class):
                            subclasses[ancestor].add(cls)
                    for part in _leaves(union(self.attributes(cls).values())):
                        if isinstance(part, Layer):
                            listed |= part.classes
                        elif part.cls != cls:
                            holders[part.cls].add(cls)
            except RecursionError:
                self.too_deep.add(module)
        # A base class that nothing builds shares the fate of its subclasses.
        depends_on = {**subclasses, **{cls: set() for cls in listed}, **holders}
        sheltered: set[Class] = set()
        while added := {cls for cls, others in depends_on.items() if others <= sheltered} - sheltered:
            sheltered |= added
        return sheltered

    def _filled(self, assigned: list[_Source], appended: list[_Source]) -> Value:
        value = union(map(self._built, assigned))
        if appended and any(isinstance(part, Layer) for part in items_of(value)):
            value |= self._layer_list(appended)
        return value

    def _built(self, source: _Source) -> Value:
        if source not in self._built_cache:
            self._built_cache[source] = NOTHING  # Ends `x = wrap(x)` and recursive factories.
            value = self._evaluate(source)
            if source.position is not None:
                value = column_of(value, source.position) | (value & _UNKNOWN)
            self._built_cache[source] = value
        return self._built_cache[source]

    def _evaluate(self, source: _Source) -> Value:
        match source.node:
            case ast.Call() as call:
                return union(self._called(each, call, source) for each in self._callees(source.at(call.func)))
            case ast.IfExp(body=first, orelse=second):
                return self._built(source.at(first)) | self._built(source.at(second))
            case ast.BoolOp(values=options):
                return union(self._built(source.at(option)) for option in options)
            case ast.Tuple(elts=columns):
                return row(*(self._built(source.at(column)) for column in columns))
            case ast.Subscript(value=whole, slice=ast.Slice()):
                return self._built(source.at(whole))  # A slice of a ModuleList is another ModuleList.
            case ast.Name() | ast.Attribute():
                bindings, key = self._bindings_of(source)
                if key not in bindings.assigned:
                    return _UNKNOWN
                return self._filled(bindings.assigned[key], bindings.appended.get(key, []))
        return NOTHING

    def _called(self, callee: Symbol | None, call: ast.Call, source: _Source) -> Value:
        arguments = [source.at(node) for node in call.args + [keyword.value for keyword in call.keywords]]
        if last_name(call.func) == LAYER_LIST_FACTORY:
            return row(NOTHING, NOTHING, self._layer_list(arguments))
        if isinstance(callee, Function):
            built = union(map(self._built, self._bindings(callee).returned))
            # A factory of lists is told the class of its layers by its caller.
            if any(isinstance(part, Layer) for part in items_of(built)):
                return built | self._layer_list(arguments)
            return built
        if not isinstance(callee, AnyClass):
            return _UNKNOWN
        if self._index.is_layer_list(callee):
            return self._layer_list(arguments)
        if self._index.is_wrapped_anywhere(callee):
            return just(NormOrEmbedding(callee))
        if isinstance(callee, Class):
            return just(Instance(callee))
        if is_from_torch(callee) and name_of(callee) in ("Sequential", "ModuleDict"):
            children = union(self._instance(cls) for cls in self._mentioned(arguments))
            return many(children) if name_of(callee) == "Sequential" else keyed(children)
        return NOTHING if is_from_torch(callee) or name_of(callee) in NEVER_A_LAYER else _UNKNOWN

    def _instance(self, cls: AnyClass) -> Value:
        if self._index.is_wrapped_anywhere(cls):
            return just(NormOrEmbedding(cls))
        return just(Instance(cls)) if isinstance(cls, Class) else NOTHING

    def _layer_list(self, arguments: list[_Source]) -> Value:
        return many(just(Layer(frozenset(c for c in self._mentioned(arguments) if isinstance(c, Class)))))

    def _callees(self, source: _Source, seen: frozenset[_Source] = frozenset()) -> list[Symbol | None]:
        if source in seen:
            return []
        if isinstance(source.node, FunctionNode | ast.Lambda):
            return [Function(source.node, source.module)]
        bindings, key = self._bindings_of(source)
        symbol = self._symbol(source)
        if key in bindings.assigned:
            options = bindings.assigned[key]
        elif isinstance(symbol, Constant):
            options = [_Source(symbol.node, symbol.module)]
        elif isinstance(source.node, ast.IfExp):
            options = [source.at(source.node.body), source.at(source.node.orelse)]
        elif isinstance(source.node, ast.Subscript):
            options = [source.at(source.node.value)]
        elif isinstance(source.node, ast.Dict):
            options = [source.at(value) for value in source.node.values]
        else:
            return [symbol]
        return [callee for option in options for callee in self._callees(option, seen | {source})]

    def _mentioned(self, sources: list[_Source]) -> set[AnyClass]:
        """The classes that the expressions name, directly or through variables, tables and factories."""
        classes: set[AnyClass] = set()
        pending, seen = list(sources), set(sources)
        while pending:
            source = pending.pop()
            for node in ast.walk(source.node):
                if not isinstance(node, ast.Name | ast.Attribute):
                    continue
                bindings, key = self._bindings_of(source.at(node))
                further = bindings.assigned.get(key, []) + bindings.appended.get(key, [])
                symbol = None if further else self._symbol(source.at(node))
                if isinstance(symbol, Class | External):
                    classes.add(symbol)
                elif isinstance(symbol, Constant):
                    further = [_Source(symbol.node, symbol.module)]
                elif isinstance(symbol, Function):
                    further = self._bindings(symbol).returned
                pending += [each for each in further if each not in seen]
                seen.update(further)
        return classes

    def _symbol(self, source: _Source) -> Symbol | None:
        owner = source.scope.owner if isinstance(source.scope, Function) else None
        match source.node:
            case ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name):
                return self._index.method(owner, name) if owner else None
            case ast.Name() | ast.Attribute() as dotted:
                return self._index.resolve(dotted, source.module)
        return None

    def _bindings_of(self, source: _Source) -> tuple[_Bindings, str]:
        key = _key(source.node)
        if isinstance(source.scope, Module):
            return _Bindings({}, {}, []), key
        if key.startswith("self.") and source.scope.owner:
            return self._stores(source.scope.owner), key
        return self._bindings(source.scope), key

    def _stores(self, cls: Class) -> _Bindings:
        """The assignments to `self` in all of a class's own methods, and those in its body."""
        if cls not in self._stores_cache:
            stores = self._stores_cache[cls] = _Bindings({}, {}, [])
            for bindings in map(self._bindings, map(cls.method, cls.method_nodes)):
                for own, merged in (bindings.assigned, stores.assigned), (bindings.appended, stores.appended):
                    for key, sources in own.items():
                        if key.startswith("self."):
                            merged.setdefault(key, []).extend(sources)
            for node in cls.node.body:
                if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                    key = "self." + _key(node.targets[0] if isinstance(node, ast.Assign) else node.target)
                    stores.assigned.setdefault(key, []).append(_Source(node.value, cls.module))
        return self._stores_cache[cls]

    def _bindings(self, function: Function) -> _Bindings:
        if function not in self._bindings_cache:
            self._bindings_cache[function] = _read_bindings(function)
        return self._bindings_cache[function]


def _read_bindings(function: Function) -> _Bindings:
    bindings = _Bindings({}, {}, [])

    def assign(key: str, node: ast.expr | FunctionNode, position: int | None = None) -> None:
        if key:
            bindings.assigned.setdefault(key, []).append(_Source(node, function, position))

    arguments = function.node.args
    names = positional_names(arguments)[::-1] + [argument.arg for argument in arguments.kwonlyargs]
    padding = [None] * (len(positional_names(arguments)) - len(arguments.defaults))
    for name, default in zip(names, [*arguments.defaults[::-1], *padding, *arguments.kw_defaults], strict=True):
        if default and last_name(default):
            assign(name, default)
    if isinstance(function.node, ast.Lambda):
        bindings.returned.append(_Source(function.node.body, function))
        return bindings
    for node in statements(function.node.body):
        match node:
            case ast.Assign(targets=targets, value=value):
                for target in targets:
                    assign(_key(target), value)
                    for position, column in enumerate(getattr(target, "elts", [])):
                        assign(_key(column), value, position)
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                assign(_key(target), value)
            case ast.FunctionDef():
                assign(node.name, node)
            case ast.Return(value=ast.expr() as value):
                bindings.returned.append(_Source(value, function))
            case ast.AugAssign(target=target, value=value):
                bindings.appended.setdefault(_key(target), []).append(_Source(value, function))
            case ast.Expr(ast.Call(ast.Name("setattr"), [ast.Name("self"), label, value])) if string_of(label):
                assign("self." + string_of(label), value)
            case ast.Expr(ast.Call(ast.Attribute(target, verb), [*_, value] as given)) if verb in _ADDS_A_CHILD:
                if _key(target) == "self":
                    assign("self." + string_of(given[0]), value)
                else:
                    bindings.appended.setdefault(_key(target), []).append(_Source(value, function))
    bindings.appended.pop("", None)
    return bindings


def _key(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self":
        return f"self.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def _named(value: Value, attribute: str) -> Value:
    if Unknown() in value:
        return value - _UNKNOWN | just(Unknown.named(attribute))
    return value


def _leaves(value: Value) -> Iterator[Instance | Layer]:
    for part in value:
        if isinstance(part, Many | Keyed):
            yield from _leaves(part.items)
        elif isinstance(part, Instance | Layer):
            yield part
