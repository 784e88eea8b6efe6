"""Follow wrapped modules from each entry point through the calls that it makes."""

import ast
from dataclasses import dataclass

from .construction import Construction
from .frame import Frame, Variables
from .index import Index
from .rules import PIPELINE_BOUNDS, WRAPPED_ORIGINAL
from .sources import Class, Function, Module
from .syntax import excerpt, positional_names
from .values import (
    NOTHING,
    Closure,
    Instance,
    Layer,
    Part,
    PipelineBound,
    Unknown,
    Value,
    Wrappable,
    can_reach_a_wrapper,
    just,
    many,
    union,
)

MAX_CALL_DEPTH = 48
# For one file.
MAX_CALLS = 5000


class PastLimit(Exception):
    """The trace was cut short, so finding nothing would prove nothing."""


@dataclass(frozen=True)
class Site:
    module: Module
    node: ast.expr | ast.pattern
    message: str


class Tracer:
    def __init__(self, index: Index, construction: Construction) -> None:
        self.index = index
        self.sites: list[Site] = []
        self._construction = construction
        self._returned: dict[tuple[Function, frozenset[tuple[str, Value]]], Value] = {}
        self._active: list[Function] = []
        self._entry_point = ""
        self._calls = 0

    def trace_entry_points(self, module: Module) -> None:
        self._calls = 0
        for cls in module.definitions.classes:
            if cls in self._construction.sheltered:
                continue
            for name in self.index.entry_points(cls):
                self._entry_point = f"{cls.node.name}.{name}"
                self.call(self.attribute(just(Instance(cls)), name), [], {})
        for function in module.definitions.functions:
            if function.is_detached_entry_point:
                self._entry_point = function.name
                self.call(just(Closure(function)), [just(Unknown.named("model"))], {})

    def report(self, module: Module, node: ast.expr | ast.pattern, subject: Wrappable) -> None:
        what = "a child of a ModuleList" if isinstance(subject, Layer) else "an RMSNorm or embedding"
        message = (
            f"`{excerpt(node)}` depends on the class of {what}, which regional compilation "
            f"replaces with an OptimizedModule (reached from {self._entry_point})"
        )
        self.sites.append(Site(module, node, message))

    def attribute(self, value: Value, name: str) -> Value:
        if name in PIPELINE_BOUNDS:
            return just(PipelineBound())
        if name == WRAPPED_ORIGINAL:
            return NOTHING
        return union(self._attribute_of(part, name) for part in value)

    def method(self, instance: Instance, name: str, *, after: Class | None = None) -> Value:
        method = self.index.method(instance.cls, name, after=after)
        if method is None:
            return NOTHING
        if method.is_decorated("staticmethod"):
            return just(Closure(method))
        bound = just(Closure(method, (just(instance),)))
        return self.call(bound, [], {}) if method.is_decorated("property", "cached_property") else bound

    def children(self, value: Value) -> Value:
        """What `children()` yields, apart from the items of a list."""
        return union(
            child
            for part in value
            if isinstance(part, Instance) and not part.sheltered
            for child in self._construction.attributes(part.cls).values()
        )

    def call(self, callee: Value, positional: list[Value], keywords: Variables) -> Value:
        returned = NOTHING
        for part in callee:
            if isinstance(part, Closure):
                returned |= self._enter(part, positional, keywords)
            elif isinstance(part, Instance | Layer) and (any(positional) or any(keywords.values())):
                forward = self._attribute_of(part, "forward")
                closures = frozenset(each for each in forward if isinstance(each, Closure))
                returned |= self.call(closures, positional, keywords)
        return returned

    def _attribute_of(self, part: Part, name: str) -> Value:
        if isinstance(part, Layer):
            # The wrapper hands attribute access to the layer, whose own children stay as they were.
            return union(self._attribute_of(Instance(cls, sheltered=True), name) for cls in part.classes)
        if isinstance(part, Unknown):
            return just(Unknown.named(name))
        if not isinstance(part, Instance):
            return NOTHING
        if self.index.method(part.cls, name):
            return self.method(part, name)
        held = self._construction.attributes(part.cls).get(name)
        if part.sheltered:
            return frozenset(Instance(each.cls, True) for each in held or () if isinstance(each, Instance))
        return just(Unknown.named(name)) if held is None else held

    def _enter(self, closure: Closure, positional: list[Value], keywords: Variables) -> Value:
        function = closure.function
        variables = {**dict(closure.captured), **_bind(function, [*closure.leading, *positional], keywords)}
        variables = {name: value for name, value in variables.items() if value}
        if not any(map(can_reach_a_wrapper, variables.values())):
            return NOTHING
        key = (function, frozenset(variables.items()))
        if key not in self._returned:
            if self._active.count(function) > 1:
                return NOTHING
            self._calls += 1
            if len(self._active) >= MAX_CALL_DEPTH:
                raise PastLimit(f"its calls go deeper than the limit of {MAX_CALL_DEPTH}")
            if self._calls > MAX_CALLS:
                raise PastLimit(f"it has more ways through its calls than the limit of {MAX_CALLS:,}")
            self._active.append(function)
            try:
                self._returned[key] = Frame(self, function, variables).run()
            finally:
                self._active.pop()
        return self._returned[key]


def _bind(function: Function, positional: list[Value], keywords: Variables) -> Variables:
    arguments = function.node.args
    names = positional_names(arguments)
    variables = dict.fromkeys(names + [argument.arg for argument in arguments.kwonlyargs], NOTHING)
    variables |= dict(zip(names, positional, strict=False))
    variables |= {name: value for name, value in keywords.items() if name in variables}
    if arguments.vararg:
        variables[arguments.vararg.arg] = many(union(positional[len(names) :]))
    return variables
