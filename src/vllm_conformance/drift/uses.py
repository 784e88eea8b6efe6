"""Reads from the suite's own source which names of vLLM it uses, and looks each one up in a release."""

from __future__ import annotations

import ast
import importlib.util
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from vllm_conformance.core.paths import CHECKS, PACKAGE
from vllm_conformance.drift.meaning import FUNCTIONS, Block, Folder, Meaning, Packages, imported_from

# The folder that touches vLLM, and the one that it hands vLLM's results to.
READ = ("internals", "engine/child")
DOTTED = re.compile(r"vllm(\.\w+)+")
METRIC = re.compile(r'"(vllm:\w+?)(?:_total)?["@]')
VARIABLE = re.compile(r'"(VLLM_\w+)"(?::|\] =)')
QUOTED = re.compile(rb"""["'](vllm[:.][\w.]+|VLLM_\w+)""")
FORGIVING = re.compile(r"suppress\(.*\b(AttributeError|ImportError|Exception)\b")


@dataclass(frozen=True, order=True)
class Use:
    name: str
    # The suite's file.
    file: str
    present: bool

    def __str__(self) -> str:
        return f"{self.name}, used in {self.file}"


def installed_vllm() -> Path | None:
    spec = importlib.util.find_spec("vllm")
    return Path(spec.origin).parent if spec and spec.origin else None


def missing_from(vllm: Folder) -> list[Use]:
    return [use for use in uses(vllm) if not use.present]


def uses(vllm: Folder) -> list[Use]:
    packages = Packages({"vllm": vllm, PACKAGE.name: PACKAGE})
    quoted = {name.decode() for source in _sources(vllm) for name in QUOTED.findall(source)}
    found: set[Use] = set()
    for file in (file for folder in READ for file in (PACKAGE / folder).glob("*.py")):
        place = file.relative_to(PACKAGE)
        if module := packages.module(".".join([PACKAGE.name, *place.with_suffix("").parts])):
            names = _in_block(packages, module)
            found |= {Use(name, place.as_posix(), present or name in quoted) for name, present in names}
    for file in {*PACKAGE.rglob("*.py"), *CHECKS.glob("*.py")}:
        text = file.read_text(encoding="utf-8")
        # The variables that a declaration sets may be a plugin's.
        variables = VARIABLE.findall(text) if file.parent.name in ("engine", "internals") else []
        found |= {
            Use(name, f"{file.parent.name}/{file.name}", name in quoted) for name in METRIC.findall(text) + variables
        }
    return sorted(found)


def _sources(folder: Folder) -> Iterator[bytes]:
    for each in folder.iterdir():
        if each.is_dir():
            yield from _sources(each)
        elif each.name.endswith(".py"):
            yield each.read_bytes()


def _in_block(packages: Packages, block: Block) -> Iterator[tuple[str, bool]]:
    """Each name, and whether the release has it. Those that the code can do without are left out."""
    spared = (part for node in block.own_nodes for part in _spared_by(node, packages, block))
    guarded = {inside for part in spared for inside in ast.walk(part)}
    asked_for = {name for node in block.own_nodes if (name := _asked_for(node))}
    for node in (each for each in block.own_nodes if each not in guarded):
        yield from (use for use in _in_node(packages, block, node) if use[0].rpartition(".")[2] not in asked_for)
    for inner in block.inner.values():
        yield from _in_block(packages, inner)


def _spared_by(node: ast.AST, packages: Packages, block: Block) -> Sequence[ast.AST]:
    """The code below a node that never runs on this release, or whose failure is forgiven."""
    match node:
        case ast.With(items) if any(FORGIVING.search(ast.unparse(item)) for item in items):
            return [node]
        case ast.If(test, body, otherwise) | ast.IfExp(test, body, otherwise):
            match test:
                case ast.Call(ast.Name("hasattr"), [asked, ast.Constant(str(name))]):
                    if isinstance(owner := packages.meaning(asked, block), Block):
                        untaken = otherwise if packages.has(owner, name) else body
                        return untaken if isinstance(untaken, list) else [untaken]
    return []


def _asked_for(node: ast.AST) -> str:
    match node:
        case ast.Call(ast.Name("hasattr" | "getattr"), [_, ast.Constant(str(name)), *_]):
            return name
    return ""


def _in_node(packages: Packages, block: Block, node: ast.AST) -> Iterator[tuple[str, bool]]:
    def members(owner: Meaning, *names: str) -> Iterator[tuple[str, bool]]:
        if isinstance(owner, Block) and _is_of_vllm(owner.name) and not isinstance(owner.node, FUNCTIONS):
            yield from ((f"{owner.name}.{name}", packages.has(owner, name)) for name in names if name[:2] != "__")

    match node:
        case ast.ImportFrom(names=names) if _is_of_vllm(source := imported_from(node, block)):
            module = packages.module(source)
            yield from members(module, *(each.name for each in names)) if module else [(source, False)]
        case ast.Attribute(owner, name):
            yield from members(packages.meaning(owner, block), name)
        case ast.Call(ast.Name("getattr"), [owner, ast.Name(parameter)]):
            yield from members(packages.meaning(owner, block), *_literals(block, parameter))
        case ast.Call(function, _, keywords):
            called = packages.meaning(function, block)
            if isinstance(called, Block) and _is_of_vllm(called.name) and (taken := _parameters(packages, called)):
                yield from ((f"{called.name}({each.arg}=)", each.arg in taken) for each in keywords if each.arg)
        case ast.Constant(str(name)) if DOTTED.fullmatch(name):
            home, _, last = name.rpartition(".")
            yield name, bool((module := packages.module(home)) and packages.has(module, last))


def _is_of_vllm(name: str) -> bool:
    return name.partition(".")[0] == "vllm"


def _literals(function: Block, parameter: str) -> list[str]:
    """The values of a parameter whose annotation names a Literal of the same module."""
    module = function
    while module.outer:
        module = module.outer
    declared = (node.annotation for node, _ in function.bindings.get(parameter, ()) if isinstance(node, ast.arg))
    aliases = (node for each in declared if each for node, _ in module.bindings.get(ast.unparse(each), ()))
    return [str(each.value) for alias in aliases for each in ast.walk(alias) if isinstance(each, ast.Constant)]


def _parameters(packages: Packages, called: Block) -> set[str]:
    """Empty where it takes any keyword."""
    if isinstance(called.node, FUNCTIONS):
        taken = called.node.args
        return set() if taken.kwarg else {each.arg for each in (*taken.args, *taken.kwonlyargs)}
    if isinstance(constructor := packages.member(called, "__init__"), Block):
        return _parameters(packages, constructor)
    return {name for each in packages.lineage(called) for name in each.bindings}
