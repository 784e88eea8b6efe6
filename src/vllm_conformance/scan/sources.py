"""Find Python files, parse them, and list what each one defines."""

from __future__ import annotations

import ast
import os
import re
import symtable
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import decode_source
from pathlib import Path

from .result import Unreadable
from .rules import is_entry_point
from .syntax import FunctionNode, last_name, positional_names, statements

_DEFINED_FUNCTION = re.compile(r"def +(\w+)")
_CLASS_BASES = re.compile(r"class +\w+(?:\[[^]]*\])? *\(([^)]*)")


@dataclass(frozen=True)
class Import:
    level: int
    dotted: tuple[str, ...]


@dataclass(frozen=True)
class Function:
    node: FunctionNode | ast.Lambda
    module: Module
    owner: Class | None = None

    @property
    def name(self) -> str:
        return "<lambda>" if isinstance(self.node, ast.Lambda) else self.node.name

    @property
    def is_detached_entry_point(self) -> bool:
        """Plugins write `def forward(self, ...)` at the top level and patch it into a model."""
        return is_entry_point(self.name) and positional_names(self.node.args)[:1] == ["self"]

    def is_decorated(self, *names: str) -> bool:
        return not isinstance(self.node, ast.Lambda) and any(
            last_name(decorator) in names for decorator in self.node.decorator_list
        )


@dataclass(frozen=True)
class Class:
    node: ast.ClassDef
    module: Module

    @cached_property
    def method_nodes(self) -> dict[str, FunctionNode]:
        return {
            node.name: node
            for node in statements(self.node.body)
            if isinstance(node, FunctionNode) and not Function(node, self.module).is_decorated("setter", "deleter")
        }

    def method(self, name: str) -> Function:
        return Function(self.method_nodes[name], self.module, self)


@dataclass(frozen=True)
class Constant:
    node: ast.expr
    module: Module


@dataclass
class Definitions:
    names: dict[str, Import | Function | Class | Constant] = field(default_factory=dict)
    imports: dict[str, Import] = field(default_factory=dict)
    classes: list[Class] = field(default_factory=list)
    functions: list[Function] = field(default_factory=list)


class Module:
    """One valid Python file. Its tree is built on demand: all of vLLM's would take over 2 GB."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.text = decode_source(path.read_bytes())
        location = Path(os.path.abspath(path)).with_suffix("")
        self.package = location.parent.parts
        self.dotted = self.package if location.name == "__init__" else location.parts
        self.has_entry_point = any(map(is_entry_point, _DEFINED_FUNCTION.findall(self.text)))
        self._definitions: Definitions | None = None
        if self.has_entry_point:
            self._definitions = self._parse()
        else:
            symtable.symtable(self.text, str(path), "exec")  # The cheapest check of syntax.

    @property
    def definitions(self) -> Definitions:
        if self._definitions is None:
            self._definitions = self._parse()
        return self._definitions

    def drop_tree(self) -> None:
        """Break the cycle through `definitions`, so that the tree is freed without the garbage collector."""
        self._definitions = None

    @cached_property
    def possible_base_names(self) -> set[str]:
        """The names in the file's class headers and what they are aliases of, read without a tree."""
        names = set(re.findall(r"\w+", " ".join(_CLASS_BASES.findall(self.text))))
        aliases = [name for name in names if f" as {name}" in self.text]
        return names.union(*(re.findall(rf"\b(\w+) as {alias}\b", self.text) for alias in aliases))

    def _parse(self) -> Definitions:
        tree = ast.parse(self.text, self.path)
        found = Definitions()
        for node in statements(tree.body):
            if isinstance(node, FunctionNode):
                found.names[node.name] = function = Function(node, self)
                found.functions.append(function)
            elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    if isinstance(target, ast.Name):
                        found.names[target.id] = Constant(node.value, self)
        # Imports and classes inside functions count too: models use both to break import cycles.
        for node in statements(tree.body, enter_scopes=True):
            if isinstance(node, ast.ClassDef):
                found.names[node.name] = cls = Class(node, self)
                found.classes.append(cls)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                found.imports.update(_imports(node))
        found.names = {**found.imports, **found.names}
        return found


def read_modules(paths: Iterable[Path]) -> tuple[list[Module], list[Unreadable]]:
    modules: list[Module] = []
    unreadable: list[Unreadable] = []
    files = {os.path.realpath(file): file for path in paths for file in _python_files(path, unreadable)}
    for file in files.values():
        try:
            modules.append(Module(file))
        except OSError as error:
            unreadable.append(Unreadable(file, str(error.strerror)))
        except (SyntaxError, ValueError, LookupError, RecursionError, MemoryError) as error:
            unreadable.append(Unreadable(file, f"{type(error).__name__}: {error}"))
    return modules, unreadable


def _python_files(path: Path, unreadable: list[Unreadable]) -> Iterator[Path]:
    if not os.path.isdir(path):
        yield path
        return

    def note(error: OSError) -> None:
        unreadable.append(Unreadable(Path(error.filename), str(error.strerror)))

    for folder, subfolders, names in os.walk(path, onerror=note):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield from (Path(folder, name) for name in sorted(names) if name.endswith(".py"))


def _imports(node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, Import]]:
    for alias in node.names:
        dotted = tuple(alias.name.split("."))
        if isinstance(node, ast.ImportFrom):
            package = tuple(node.module.split(".")) if node.module else ()
            yield alias.asname or alias.name, Import(node.level, package + dotted)
        else:
            yield alias.asname or dotted[0], Import(0, dotted if alias.asname else dotted[:1])
