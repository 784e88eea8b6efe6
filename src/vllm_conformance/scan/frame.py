"""Walk one function in execution order, tracking which variables hold wrapped modules."""

from __future__ import annotations

import ast
from typing import Protocol

from .containers import BOUND, through_function, through_method
from .index import Index
from .sources import Class, Function, Module
from .syntax import FunctionNode, is_called_in, last_name, positional_names, string_of
from .values import (
    NOTHING,
    ClassOf,
    Closure,
    Instance,
    Layer,
    Unknown,
    Value,
    Wrappable,
    can_reach_a_wrapper,
    class_names_in,
    class_of,
    column_of,
    entries_of,
    items_of,
    just,
    keyed,
    many,
    on_this_rank,
    row,
    union,
    unwrapped,
)
from .verdict import Tested, asks_whether_wrapped, looks_through_wrapper, tested_classes, wrapping_changes

Variables = dict[str, Value]

_NAMES_OF_A_CLASS = ("__name__", "__qualname__", "__module__")
_TESTS_A_STRING = ("startswith", "endswith", "find")
_LOOKS_UP_ITS_ARGUMENT = ("get", "index", "getattr", "hasattr", "match", "fullmatch", "search", "dispatch")


class Program(Protocol):
    """What a frame asks about the code beyond its own function."""

    index: Index

    def report(self, module: Module, node: ast.expr | ast.pattern, subject: Wrappable) -> None: ...
    def attribute(self, value: Value, name: str) -> Value: ...
    def method(self, instance: Instance, name: str, *, after: Class | None = None) -> Value: ...
    def children(self, value: Value) -> Value: ...
    def call(self, callee: Value, positional: list[Value], keywords: Variables) -> Value: ...


class Frame:
    def __init__(self, program: Program, function: Function, variables: Variables) -> None:
        self._program = program
        self._function = function
        self._variables = dict(variables)
        self._returned = NOTHING
        self._loop_exits: list[Variables] = []
        self._excused = False

    def run(self) -> Value:
        """Report the function's tests on wrapped modules, and give what it returns or yields."""
        node = self._function.node
        if isinstance(node, ast.Lambda):
            return self._value(node.body)
        self._block(node.body)
        return self._returned

    # Statements. Each returns whether execution can go on to the next one.

    def _block(self, body: list[ast.stmt]) -> bool:
        return all(self._statement(node) for node in body)

    def _statement(self, node: ast.stmt) -> bool:
        match node:
            case ast.Assign():
                value = self._value(node.value)
                for target in node.targets:
                    self._assign(target, value)
            case ast.If():
                return self._if(node)
            case ast.Return():
                value = self._value(node.value)
                self._returned |= value
                return False
            case ast.AnnAssign(value=ast.expr()):
                self._assign(node.target, self._value(node.value))
            case ast.AugAssign():
                self._add(node.target, self._value(node.value))
            case ast.For() | ast.AsyncFor() | ast.While():
                self._loop(node)
            case ast.With() | ast.AsyncWith():
                for item in node.items:
                    self._value(item.context_expr)
                return self._block(node.body)
            case ast.Try():
                return self._try(node)
            case ast.Match():
                return self._match(node)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self._variables[node.name] = self._closure(node)
            case ast.Continue() | ast.Break():
                self._loop_exits.append(self._variables)
                return False
            case ast.Raise():
                return False
            case ast.Assert():
                self._value(node.test)
            case ast.Expr():
                self._value(node.value)
        return True

    def _if(self, node: ast.If) -> bool:
        self._value(node.test)
        branches = [
            (self._assuming(node.test, True), node.body),
            (self._assuming(node.test, False), node.orelse),
        ]
        return self._either(branches)

    def _either(self, branches: list[tuple[Variables, list[ast.stmt]]]) -> bool:
        outcomes = []
        for variables, body in branches:
            self._variables = dict(variables)
            if self._block(body):
                outcomes.append(self._variables)
        self._variables = _merge(outcomes)
        return bool(outcomes)

    def _assuming(self, test: ast.expr, answer: bool) -> Variables:
        asked = asks_whether_wrapped(test)
        if asked and asked[1] != answer:
            return {**self._variables, asked[0]: unwrapped(self._variables.get(asked[0], NOTHING))}
        return self._variables

    def _loop(self, node: ast.For | ast.AsyncFor | ast.While) -> None:
        outer_exits = self._loop_exits
        for _ in range(2):  # The second pass sees what the first left behind, such as `previous = layer`.
            before = dict(self._variables)
            if isinstance(node, ast.While):
                self._value(node.test)
            else:
                self._iterate(node.target, node.iter, node)
            self._loop_exits = [before]
            if self._block(node.body):
                self._loop_exits.append(self._variables)
            self._variables = _merge(self._loop_exits)
            if self._variables == before:
                break
        self._loop_exits = outer_exits
        if isinstance(node, ast.While):
            self._variables = self._assuming(node.test, False)
        self._either([(self._variables, node.orelse), (self._variables, [])])

    def _iterate(self, target: ast.expr, iterable: ast.expr, loop: ast.AST) -> None:
        value = self._value(iterable)
        items = items_of(value)
        # Whatever the list is named, items that get called are layers.
        is_unknown = any(isinstance(part, Unknown) for part in value)
        if is_unknown and isinstance(target, ast.Name) and is_called_in(target.id, loop):
            items |= just(Layer())
        self._assign(target, items)

    def _try(self, node: ast.Try) -> bool:
        before = dict(self._variables)
        if any(map(looks_through_wrapper, node.body)):
            # Asking a wrapper for its original cannot fail, so the handlers see no wrapper.
            before = {name: unwrapped(value) for name, value in before.items()}
        handlers = [(before, handler.body) for handler in node.handlers]
        at_start = self._variables
        goes_on = self._either([(at_start, node.body + node.orelse), *handlers])
        if not goes_on:
            self._variables = dict(at_start)
        return self._block(node.finalbody) and goes_on

    def _match(self, node: ast.Match) -> bool:
        subject = self._value(node.subject)
        before, branches = self._variables, []
        for case in node.cases:
            self._variables = dict(before)
            self._pattern(case.pattern, subject)
            self._value(case.guard)
            branches.append((self._variables, case.body))
        return self._either([*branches, (before, [])])

    def _pattern(self, pattern: ast.pattern, subject: Value) -> None:
        match pattern:
            case ast.MatchClass():
                self._judge(pattern, class_of(subject), pattern.cls)
            case ast.MatchValue():
                self._judge(pattern, subject, pattern.value)
            case ast.MatchOr():
                for option in pattern.patterns:
                    self._pattern(option, subject)
            case ast.MatchSequence():
                for position, column in enumerate(pattern.patterns):
                    self._pattern(column, column_of(subject, position))
            case ast.MatchAs():
                if pattern.pattern:
                    self._pattern(pattern.pattern, subject)
                if pattern.name:
                    self._variables[pattern.name] = subject

    def _assign(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Name):
            self._variables[target.id] = value
        elif isinstance(target, ast.Tuple | ast.List):
            for position, column in enumerate(target.elts):
                if isinstance(column, ast.Starred):
                    self._assign(column.value, many(items_of(value)))
                else:
                    self._assign(column, column_of(value, position))
        elif isinstance(target, ast.Subscript):
            self._add(target.value, keyed(value))

    def _add(self, target: ast.expr, value: Value) -> None:
        if value and isinstance(target, ast.Name):
            self._variables[target.id] = self._variables.get(target.id, NOTHING) | value

    # Expressions.

    def _value(self, node: ast.AST | None) -> Value:
        match node:
            case ast.Name():
                return self._variables.get(node.id, NOTHING)
            case None | ast.Constant():
                return NOTHING
            case ast.Attribute():
                return self._attribute(node, self._value(node.value), node.attr)
            case ast.Call():
                return self._call(node)
            case ast.Subscript():
                return self._subscript(node)
            case ast.Compare():
                self._compare(node)
            case ast.Tuple() | ast.List() | ast.Set():
                values = [self._value(element) for element in node.elts]
                is_row = isinstance(node, ast.Tuple) and ast.Starred not in map(type, node.elts)
                return row(*values) if is_row else many(union(values))
            case ast.Starred():
                return items_of(self._value(node.value))
            case ast.Dict():
                return keyed(union(map(self._value, node.values)))
            case ast.BinOp():
                operands = self._value(node.left) | self._value(node.right)
                return many(items_of(operands)) | class_names_in(operands)
            case ast.BoolOp():
                return self._any_operand(node)
            case ast.IfExp():
                return self._conditional(node)
            case ast.NamedExpr():
                self._assign(node.target, value := self._value(node.value))
                return value
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                return self._comprehension(node)
            case ast.Lambda():
                return self._closure(node)
            case ast.Yield() | ast.YieldFrom():
                value = self._value(node.value)
                self._returned |= many(value if isinstance(node, ast.Yield) else items_of(value))
            case ast.JoinedStr() | ast.FormattedValue():
                return class_names_in(union(map(self._value, ast.iter_child_nodes(node))))
            case _:
                for child in ast.iter_child_nodes(node):
                    self._value(child)
        return NOTHING

    def _attribute(self, node: ast.expr, owner: Value, name: str) -> Value:
        if name == "__class__":
            return class_of(owner)
        if name in _NAMES_OF_A_CLASS:
            return class_names_in(owner)
        # `type(layer).kind` reads from the wrapper's class, which forwards nothing.
        self._judge(node, frozenset(p for p in owner if isinstance(p, ClassOf) and not p.is_name), None)
        return self._program.attribute(owner, name)

    def _subscript(self, node: ast.Subscript) -> Value:
        whole = self._value(node.value)
        if isinstance(node.slice, ast.Slice):
            is_local = [self._value(node.slice.lower), self._value(node.slice.upper)] == [BOUND] * 2
            return many(on_this_rank(items_of(whole)) if is_local else items_of(whole)) | class_names_in(whole)
        key = self._value(node.slice)
        self._judge(node, key | items_of(key), None)
        if isinstance(node.slice, ast.Constant) and isinstance(node.slice.value, int):
            return column_of(whole, node.slice.value) | class_names_in(whole)
        return on_this_rank(entries_of(whole)) if key == BOUND else entries_of(whole) | class_names_in(whole)

    def _compare(self, node: ast.Compare) -> None:
        operands = [node.left, *node.comparators]
        for position, operand in enumerate(operands):
            value = self._value(operand)
            self._judge(node, value | items_of(value), operands[position - 1 if position else 1])

    def _any_operand(self, node: ast.BoolOp) -> Value:
        # `isinstance(x, A) or isinstance(x._orig_mod, A)` covers both states between them.
        was_excused = self._excused
        self._excused |= looks_through_wrapper(node)
        value = union(map(self._value, node.values))
        is_fallback, self._excused = self._excused and not was_excused, was_excused
        return unwrapped(value) if is_fallback else value

    def _conditional(self, node: ast.IfExp) -> Value:
        self._value(node.test)
        before, value = self._variables, NOTHING
        for answer, branch in (True, node.body), (False, node.orelse):
            self._variables = self._assuming(node.test, answer)
            value |= self._value(branch)
            self._variables = before
        return value

    def _comprehension(self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp) -> Value:
        outer, self._variables = self._variables, dict(self._variables)
        for clause in node.generators:
            self._iterate(clause.target, clause.iter, node)
            for condition in clause.ifs:
                self._value(condition)
        value = keyed(self._value(node.value)) if isinstance(node, ast.DictComp) else many(self._value(node.elt))
        self._variables = outer
        return value

    def _closure(self, node: FunctionNode | ast.Lambda) -> Value:
        function = Function(node, self._function.module, self._function.owner)
        used = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
        captured = frozenset(item for item in self._variables.items() if item[0] in used)
        closure = just(Closure(function, (), captured))
        self._program.call(closure, [], {})  # It may be handed to code that is out of sight.
        return closure

    def _call(self, node: ast.Call) -> Value:
        name = last_name(node.func)
        receiver = self._value(node.func.value) if isinstance(node.func, ast.Attribute) else NOTHING
        arguments = [self._value(argument) for argument in node.args]
        keywords = {keyword.arg or "": self._value(keyword.value) for keyword in node.keywords}
        callee = self._local_callee(node.func, receiver)
        # Resolving an import may cost a parse, so do it only for a call that is given part of the model.
        if not callee and not receiver and can_reach_a_wrapper(union([*arguments, *keywords.values()])):
            callee = self._global_callee(node.func)
        self._judge_call(node, name, receiver, callee, arguments)

        if any(isinstance(part, Closure | Instance | Layer) for part in callee):
            return self._program.call(callee, arguments, keywords)
        if name == "getattr" and len(arguments) >= 2:
            attribute = string_of(node.args[1])
            found = self._attribute(node, arguments[0], attribute) if attribute else NOTHING
            return found if looks_through_wrapper(node.args[1]) else union([found, *arguments[2:]])
        if name == "partial" and arguments:
            return self._partial(self._callee(node.args[0]), arguments[1:], keywords)
        if name in ("map", "filter") and arguments:
            mapped = self._program.call(self._callee(node.args[0]), list(map(items_of, arguments[1:])), {})
            if name == "map":
                return many(mapped | through_function(last_name(node.args[0]), [items_of(arguments[-1])]))
        if name == "checkpoint" and arguments:
            return self._program.call(self._callee(node.args[0]), arguments[1:], keywords)
        if isinstance(node.func, ast.Attribute) and name in ("append", "add", "insert", "extend"):
            added = union(arguments)
            self._add(node.func.value, many(items_of(added) if name == "extend" else added))
        if name in ("children", "named_children"):
            receiver |= many(self._program.children(receiver))
        return through_method(receiver, name) if receiver else through_function(name, arguments)

    def _callee(self, node: ast.expr) -> Value:
        return self._value(node) or self._global_callee(node)

    def _local_callee(self, node: ast.expr, receiver: Value) -> Value:
        match node:
            case ast.Attribute(ast.Call(ast.Name("super")), name):
                own = positional_names(self._function.node.args)[:1]
                return union(
                    self._program.method(part, name, after=self._function.owner)
                    for part in self._variables.get(own[0] if own else "self", NOTHING)
                    if isinstance(part, Instance)
                )
            case ast.Attribute():
                return self._attribute(node, receiver, node.attr)
        return self._value(node)

    def _global_callee(self, node: ast.expr) -> Value:
        if isinstance(node, ast.Name) and node.id in self._variables:
            return NOTHING
        symbol = self._program.index.resolve(node, self._function.module)
        if isinstance(symbol, Function):
            return just(Closure(symbol, (NOTHING,) if symbol.is_decorated("classmethod") else ()))
        if isinstance(symbol, Class):
            return self._program.method(Instance(symbol, sheltered=True), "__init__")
        return NOTHING

    def _partial(self, callee: Value, arguments: list[Value], keywords: Variables) -> Value:
        self._program.call(callee, arguments, keywords)
        return frozenset(
            Closure(part.function, (*part.leading, *arguments), part.captured)
            for part in callee
            if isinstance(part, Closure)
        )

    # Tests on a class.

    def _judge_call(self, node: ast.Call, name: str, receiver: Value, callee: Value, arguments: list[Value]) -> None:
        if name == "isinstance" and len(arguments) == 2:
            self._judge(node, class_of(arguments[0]), node.args[1])
        elif name == "issubclass" and len(arguments) == 2:
            self._judge(node, arguments[0], node.args[1])
        elif name in _TESTS_A_STRING and arguments:
            self._judge(node, receiver, node.args[0])
        elif name in _LOOKS_UP_ITS_ARGUMENT and not any(isinstance(part, Closure) for part in callee):
            self._judge(node, union(arguments[: 1 if name == "get" else 2]), None)
        elif arguments and any(
            isinstance(part, Closure) and part.function.is_decorated("singledispatch", "singledispatchmethod")
            for part in callee
        ):
            self._judge(node, class_of(arguments[0]), None)

    def _judge(self, node: ast.expr | ast.pattern, value: Value, against: ast.expr | None) -> None:
        subjects: list[Wrappable] = [part.subject for part in value if isinstance(part, ClassOf)]
        if not subjects or self._excused:
            return
        index, module = self._program.index, self._function.module
        tested: list[Tested] = list(tested_classes(against, module, index)) if against else [None]
        # Layers first, so that the message does not depend on the order of a set.
        for subject in sorted(subjects, key=lambda each: not isinstance(each, Layer)):
            if wrapping_changes(subject, tested, index):
                self._program.report(module, node, subject)
                return


def _merge(outcomes: list[Variables]) -> Variables:
    merged: Variables = {}
    for variables in outcomes:
        for name, value in variables.items():
            merged[name] = merged[name] | value if name in merged else value
    return merged
