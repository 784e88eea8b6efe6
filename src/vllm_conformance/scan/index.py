"""Resolve names across the scanned files: imports, base classes and methods."""

import ast
from collections import defaultdict
from dataclasses import dataclass
from itertools import takewhile

from .rules import LAYER_LIST, WRAPPED_ANYWHERE, is_entry_point
from .sources import Class, Constant, Function, Import, Module
from .syntax import last_name


@dataclass(frozen=True)
class External:
    """A name whose definition is not among the scanned files."""

    dotted: tuple[str, ...]


Symbol = Module | Class | Function | Constant | External
AnyClass = Class | External


def name_of(cls: AnyClass) -> str:
    return cls.node.name if isinstance(cls, Class) else cls.dotted[-1]


def is_from_torch(cls: AnyClass) -> bool:
    return isinstance(cls, External) and cls.dotted[0] in ("torch", "nn")


class Index:
    def __init__(self, modules: list[Module]) -> None:
        self._by_file_name: dict[str, list[Module]] = defaultdict(list)
        for module in modules:
            self._by_file_name[module.dotted[-1]].append(module)
        self._globals: dict[tuple[Module, str], Symbol] = {}
        self._lineages: dict[Class, list[AnyClass]] = {}
        self.model_modules = self._with_subclassing_modules(modules)

    def resolve(self, node: ast.expr, module: Module) -> Symbol | None:
        """What a dotted name means at the top level of `module`."""
        if isinstance(node, ast.Name):
            return self._global(module, node.id)
        if isinstance(node, ast.Attribute) and (parent := self.resolve(node.value, module)):
            return self._member(parent, node.attr)
        return None

    def lineage(self, cls: AnyClass) -> list[AnyClass]:
        """The class and its ancestors, in method resolution order."""
        if isinstance(cls, External):
            return [cls]
        if cls not in self._lineages:
            self._lineages[cls] = [cls]  # Ends inheritance cycles.
            ancestors: list[AnyClass] = []
            for node in cls.node.bases:
                base = self.resolve(node.value if isinstance(node, ast.Subscript) else node, cls.module)
                if base == cls:
                    base = self._shadowed_import(cls)
                if isinstance(base, AnyClass):
                    ancestors += self.lineage(base)
            # A shared ancestor comes after all of its subclasses.
            self._lineages[cls] = [cls, *reversed(dict.fromkeys(reversed(ancestors)))]
        return self._lineages[cls]

    def method(self, cls: AnyClass, name: str, *, after: Class | None = None) -> Function | None:
        lineage = self.lineage(cls)
        for ancestor in lineage[lineage.index(after) + 1 :] if after and after in lineage else lineage:
            if isinstance(ancestor, Class) and name in ancestor.method_nodes:
                return ancestor.method(name)
        return None

    def entry_points(self, cls: Class) -> list[str]:
        ancestors = [each for each in self.lineage(cls) if isinstance(each, Class)]
        return sorted({name for each in ancestors for name in each.method_nodes if is_entry_point(name)})

    def is_layer_list(self, cls: AnyClass) -> bool:
        return any(name_of(ancestor) == LAYER_LIST for ancestor in self.lineage(cls))

    def is_wrapped_anywhere(self, cls: AnyClass) -> bool:
        return any(
            name_of(ancestor) in WRAPPED_ANYWHERE and not is_from_torch(ancestor) for ancestor in self.lineage(cls)
        )

    def _global(self, module: Module, name: str) -> Symbol:
        key = (module, name)
        if key not in self._globals:
            self._globals[key] = External((name,))  # Ends import cycles, and stands for builtins.
            definition = module.definitions.names.get(name)
            if isinstance(definition, Import):
                self._globals[key] = self._follow(definition, module)
            elif isinstance(definition, Constant) and last_name(definition.node):
                self._globals[key] = self.resolve(definition.node, module) or definition
            elif definition:
                self._globals[key] = definition
        return self._globals[key]

    def _member(self, parent: Symbol, name: str) -> Symbol | None:
        if isinstance(parent, Module):
            if name in parent.definitions.names:
                return self._global(parent, name)
            return self._find_module((*parent.dotted, name), parent) or External((parent.dotted[-1], name))
        if isinstance(parent, Class):
            return self.method(parent, name)
        return External((*parent.dotted, name)) if isinstance(parent, External) else None

    def _follow(self, imported: Import, importer: Module) -> Symbol:
        dotted = imported.dotted
        if imported.level:
            dotted = importer.package[: len(importer.package) - imported.level + 1] + dotted
        elif dotted[0] == "torch":
            return External(dotted)
        parent = self._find_module(dotted[:-1], importer)
        if parent and parent is not importer and dotted[-1] in parent.definitions.names:
            return self._global(parent, dotted[-1])
        return self._find_module(dotted, importer) or External(imported.dotted)

    def _find_module(self, dotted: tuple[str, ...], importer: Module) -> Module | None:
        # Import roots are unknown, so match the end of the path; of two copies the nearer one wins.
        candidates = self._by_file_name.get(dotted[-1], []) if dotted else []
        return max(
            (module for module in candidates if module.dotted[-len(dotted) :] == dotted),
            key=lambda module: _shared_folders(module, importer),
            default=None,
        )

    def _shadowed_import(self, cls: Class) -> Symbol:
        """The base in `class Model(Model)`, which plugins write to override an imported class."""
        imported = cls.module.definitions.imports.get(cls.node.name)
        return self._follow(imported, cls.module) if imported else External((cls.node.name,))

    def _with_subclassing_modules(self, modules: list[Module]) -> list[Module]:
        """The files that define an entry point, and those whose classes may inherit one."""
        chosen: dict[Module, None] = {}
        added = [module for module in modules if module.has_entry_point]
        while added:
            chosen |= dict.fromkeys(added)
            classes = [cls for module in added for cls in module.definitions.classes]
            names = {cls.node.name for cls in classes if self.entry_points(cls)}
            added = [each for each in modules if each not in chosen and each.possible_base_names & names]
        return list(chosen)


def _shared_folders(first: Module, second: Module) -> int:
    pairs = zip(first.package, second.package, strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
