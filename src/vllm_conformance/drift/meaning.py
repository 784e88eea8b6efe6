"""Follows an expression to the module, class or function that it stands for, by definitions and annotations."""

from __future__ import annotations

import ast
import importlib.util
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

Folder = Path | zipfile.Path
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
SEQUENCES = ("list", "Sequence", "MutableSequence")
WRAPPERS = ("Optional", "SkipValidation", "Final", "ClassVar", "type")


@dataclass(eq=False)
class Block:
    """A module, a class or a function. A class also stands for its instances."""

    name: str
    node: ast.AST
    outer: Block | None = None
    # Of a module: the package that its relative imports start from.
    package: str = ""

    @cached_property
    def own_nodes(self) -> list[ast.AST]:
        """In the order of the source, without what lies inside its functions and classes."""

        def below(node: ast.AST) -> Iterator[ast.AST]:
            for child in ast.iter_child_nodes(node):
                yield child
                yield from () if isinstance(child, (*FUNCTIONS, ast.ClassDef)) else below(child)

        return list(below(self.node))

    @cached_property
    def inner(self) -> dict[ast.AST, Block]:
        defined = (node for node in self.own_nodes if isinstance(node, (*FUNCTIONS, ast.ClassDef)))
        return {node: Block(f"{self.name}.{node.name}", node, self, self.package) for node in defined}

    @cached_property
    def bindings(self) -> dict[str, list[tuple[ast.AST, Block]]]:
        """The nodes that give each name a value, with their blocks. A class has those of `self.NAME` too."""
        found = defaultdict(list)
        methods = self.inner.values() if isinstance(self.node, ast.ClassDef) else ()
        for block in (self, *methods):
            prefix = "" if block is self else "self."
            for node in block.own_nodes:
                for name in (each for each in _bound_by(node) if each.startswith(prefix)):
                    found[name.removeprefix(prefix)].append((node, block))
        return dict(found)


@dataclass(frozen=True)
class Several:
    each: Block


Meaning = Block | Several | None


def _bound_by(node: ast.AST) -> list[str]:
    match node:
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name) | ast.arg(name):
            return [name]
        case ast.Import(names) | ast.ImportFrom(names=names):
            return [each.asname or each.name.partition(".")[0] for each in names]
        case ast.AnnAssign(target) | ast.NamedExpr(target) | ast.For(target) | ast.comprehension(target):
            return _names_in(target)
        case ast.Assign(targets):
            return [name for target in targets for name in _names_in(target)]
    return []


def _names_in(target: ast.expr) -> list[str]:
    match target:
        case ast.Name(name):
            return [name]
        case ast.Attribute(ast.Name("self"), name):
            return [f"self.{name}"]
        case ast.Tuple(parts):
            return [name for part in parts for name in _names_in(part)]
    return []


class Packages:
    def __init__(self, folders: Mapping[str, Folder]) -> None:
        self._folders = folders
        self._modules: dict[str, Block | None] = {}
        self._following: set[tuple[ast.AST, str]] = set()

    def module(self, name: str) -> Block | None:
        top, *parts = name.split(".")
        if name not in self._modules and top in self._folders:
            self._modules[name] = None
            places = {"/".join([*parts, "__init__.py"]): name, f"{'/'.join(parts)}.py": name.rpartition(".")[0]}
            for place, package in places.items():
                if (file := self._folders[top] / place).is_file():
                    self._modules[name] = Block(name, ast.parse(file.read_bytes()), package=package)
        return self._modules.get(name)

    def lineage(self, block: Block) -> Iterator[Block]:
        """A class and its bases, or a module and those from which it imports everything."""
        yield block
        if isinstance(block.node, ast.ClassDef) and block.outer:
            bases = (
                getattr(base, "value", base) if isinstance(base, ast.Subscript) else base for base in block.node.bases
            )
            parents = [self.meaning(base, block.outer) for base in bases]
        else:
            stars = (node for node, _ in block.bindings.get("*", ()) if isinstance(node, ast.ImportFrom))
            parents = [self.module(imported_from(node, block)) for node in stars]
        for parent in parents:
            yield from self.lineage(parent) if isinstance(parent, Block) and parent is not block else ()

    def has(self, owner: Block, name: str) -> bool:
        return any(name in each.bindings for each in self.lineage(owner)) or bool(self._submodule(owner, name))

    def member(self, owner: Meaning, name: str) -> Meaning:
        if not isinstance(owner, Block):
            return None
        bindings = (binding for each in self.lineage(owner) for binding in each.bindings.get(name, ()))
        return next(filter(None, (self._bound(*each, name) for each in bindings)), None) or self._submodule(owner, name)

    def meaning(self, expression: ast.AST | None, block: Block) -> Meaning:
        """None where the source does not say."""
        match expression:
            case ast.Name(name):
                if name in block.bindings:
                    return self.member(block, name)
                outer = block.outer
                while outer and isinstance(outer.node, ast.ClassDef):
                    outer = outer.outer
                return outer and self.meaning(expression, outer)
            case ast.Attribute(owner, name):
                return self.member(self.meaning(owner, block), name)
            case ast.Call(function):
                called = self.meaning(function, block)
                return self._returned(called) if isinstance(called, Block) else None
            case ast.BinOp(left, ast.BitOr(), right) | ast.IfExp(_, left, right) | ast.BoolOp(_, [left, right]):
                return self.meaning(left, block) or self.meaning(right, block)
            case ast.Subscript(ast.Name(kind), inside) if kind in (*SEQUENCES, *WRAPPERS):
                each = self.meaning(inside, block)
                return Several(each) if kind in SEQUENCES and isinstance(each, Block) else each
        return None

    def annotated(self, annotation: ast.AST | None, block: Block) -> Meaning:
        if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
            annotation = ast.parse(annotation.value.strip(), mode="eval").body
        return self.meaning(annotation, block)

    def _submodule(self, owner: Block, name: str) -> Block | None:
        return None if owner.outer else self.module(f"{owner.name}.{name}")

    def _returned(self, called: Block) -> Meaning:
        return self.annotated(called.node.returns, called) if isinstance(called.node, FUNCTIONS) else called

    def _bound(self, node: ast.AST, block: Block, name: str) -> Meaning:
        if (node, name) in self._following:
            return None
        self._following.add((node, name))
        try:
            return self._value_of(node, block, name)
        finally:
            self._following.remove((node, name))

    def _value_of(self, node: ast.AST, block: Block, name: str) -> Meaning:
        match node:
            case ast.FunctionDef(decorator_list=marks) if any("property" in ast.unparse(each) for each in marks):
                return self._returned(block.inner[node])
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                return block.inner[node]
            case ast.arg("self" | "cls"):
                return block.outer
            case ast.arg(_, annotation) | ast.AnnAssign(_, annotation):
                return self.annotated(annotation, block)
            case ast.Assign([ast.Name() | ast.Attribute(), *_], value) | ast.NamedExpr(_, value):
                return self.meaning(value, block)
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                own = (
                    value
                    for to, value in zip(targets, values, strict=False)
                    if {name, f"self.{name}"} & {*_names_in(to)}
                )
                return self.meaning(next(own, None), block)
            case ast.For(ast.Name(), values) | ast.comprehension(ast.Name(), values):
                return several.each if isinstance(several := self.meaning(values, block), Several) else None
            case ast.Import(names):
                return self.module(next((each.name for each in names if each.asname == name), name))
            case ast.ImportFrom(names=names):
                original = next(each.name for each in names if (each.asname or each.name) == name)
                return self.member(self.module(imported_from(node, block)), original)
        return None


def imported_from(node: ast.ImportFrom, block: Block) -> str:
    return importlib.util.resolve_name("." * node.level + (node.module or ""), block.package)
