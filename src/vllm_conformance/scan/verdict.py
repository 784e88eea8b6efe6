"""Decide whether wrapping changes the answer of a test on a module's class."""

import ast
from collections.abc import Iterator

from .index import AnyClass, External, Index, name_of
from .rules import MATCHED_BY_WRAPPER, NEVER_A_LAYER, PIPELINE_PLACEHOLDER, WRAPPED_ORIGINAL, WRAPPER
from .sources import Constant, Module
from .syntax import last_name, string_of
from .values import Layer, NormOrEmbedding, Wrappable

# None stands for a class that is only known at run time.
Tested = AnyClass | None


def tested_classes(node: ast.expr, module: Module, index: Index, depth: int = 0) -> Iterator[Tested]:
    """The classes, or class names, that an expression lists."""
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        for element in node.elts:
            yield from tested_classes(element, module, index, depth)
    elif isinstance(node, ast.BinOp):
        yield from tested_classes(node.left, module, index, depth)
        yield from tested_classes(node.right, module, index, depth)
    elif isinstance(node, ast.Constant):
        yield External((str(node.value),))
    elif isinstance(symbol := index.resolve(node, module), Constant) and depth < 8:
        yield from tested_classes(symbol.node, symbol.module, index, depth + 1)
    elif isinstance(symbol, External) and not _is_class_name(symbol.dotted[-1]):
        yield None
    else:
        yield symbol if isinstance(symbol, AnyClass) else None


def wrapping_changes(subject: Wrappable, tested: list[Tested], index: Index) -> bool:
    if any(cls and name_of(cls) in MATCHED_BY_WRAPPER for cls in tested):
        return False
    return any(_may_be_a(subject, cls, index) for cls in tested)


def asks_whether_wrapped(test: ast.expr) -> tuple[str, bool] | None:
    """For a test that detects the wrapper: the variable it tests, and the answer a wrapper gives."""
    match test:
        case ast.UnaryOp(ast.Not(), operand) if asked := asks_whether_wrapped(operand):
            return asked[0], not asked[1]
        case ast.Call(ast.Name("hasattr" | "isinstance"), [ast.Name(name), what]) if _names_wrapper(what):
            return name, True
        case ast.Compare(left, [operator], [right]):
            for node in ast.walk(left):
                match node:
                    case ast.Call(ast.Name("getattr"), [ast.Name(name), what, _]) if _names_wrapper(what):
                        return name, isinstance(operator, ast.IsNot | ast.NotEq)
                    case ast.Call(ast.Name("type"), [ast.Name(name)]) | ast.Attribute(ast.Name(name), "__class__") if (
                        _names_wrapper(right)
                    ):
                        return name, isinstance(operator, ast.Is | ast.Eq)
    return None


def looks_through_wrapper(node: ast.AST) -> bool:
    return any(_names_wrapper(each) for each in ast.walk(node))


def _may_be_a(subject: Wrappable, cls: Tested, index: Index) -> bool:
    if isinstance(subject, Layer):
        name = name_of(cls) if cls else ""
        return name not in NEVER_A_LAYER and not (name == PIPELINE_PLACEHOLDER and subject.on_this_rank)
    if isinstance(subject, NormOrEmbedding):
        # Any other class fails to match before wrapping as well.
        return cls is None or index.is_wrapped_anywhere(cls) or name_of(cls) in map(name_of, index.lineage(subject.cls))
    return cls is not None and index.is_wrapped_anywhere(cls)


def _names_wrapper(node: ast.AST) -> bool:
    return (last_name(node) or string_of(node)) in (WRAPPER, WRAPPED_ORIGINAL)


def _is_class_name(name: str) -> bool:
    return name in NEVER_A_LAYER or (name.lstrip("_")[:1].isupper() and not name.isupper())
