"""Small questions about syntax trees."""

import ast
from collections.abc import Iterable, Iterator

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef


def statements(body: Iterable[ast.AST], *, enter_scopes: bool = False) -> Iterator[ast.AST]:
    """Every statement of a block, in source order. Far cheaper than `ast.walk`, which visits expressions."""
    pending = list(body)[::-1]
    while pending:
        node = pending.pop()
        yield node
        if isinstance(node, (ast.Assign, ast.Expr, ast.Return)):
            continue
        if enter_scopes or not isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            for block in ("finalbody", "orelse", "handlers", "cases", "body"):
                pending += getattr(node, block, [])[::-1]


def last_name(node: ast.AST) -> str:
    """`c` for both `c` and `a.b.c`; empty for any other expression."""
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


def string_of(node: ast.AST) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def positional_names(arguments: ast.arguments) -> list[str]:
    return [argument.arg for argument in arguments.posonlyargs + arguments.args]


def is_called_in(name: str, scope: ast.AST) -> bool:
    return any(
        isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == name
        for node in ast.walk(scope)
    )


def excerpt(node: ast.AST, width: int = 80) -> str:
    text = " ".join(ast.unparse(node).split())
    return text if len(text) <= width else text[: width - 3] + "..."
