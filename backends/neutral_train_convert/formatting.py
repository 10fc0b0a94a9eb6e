"""Lays expressions out as ruff would, within its default width."""

import ast
from collections.abc import Iterable

WIDTH = 88
INDENT = "    "


def parse(expression: str) -> ast.expr:
    return ast.parse(expression, mode="eval").body


def text_of(node: ast.expr) -> str:
    return ast.unparse(node).replace("'", '"')


def lines_of(start: str, node: ast.expr, depth: int, end: str = "") -> list[str]:
    """Return `start`, the expression and `end`, on one line if they fit."""
    margin, text = INDENT * depth, text_of(node)
    if start == "return " and isinstance(node, ast.Tuple) and len(node.elts) > 1:
        text = text[1:-1]
    if len(margin + start + text + end) <= WIDTH:
        return [margin + start + text + end]
    items: list[tuple[str, ast.expr]] = []
    if isinstance(node, ast.Call) and (node.args or node.keywords):
        opening, closing = text_of(ast.Call(node.func, [], []))[:-1], ")"
        items = [("", each) for each in node.args] + [(f"{k.arg}=", k.value) for k in node.keywords]
    elif isinstance(node, (ast.List, ast.Tuple)):
        opening, closing = "[]" if isinstance(node, ast.List) else "()"
        items = [("", each) for each in node.elts]
    if not items or len(margin + start + opening) > WIDTH:
        if end or len(margin + INDENT + text) > WIDTH:
            return [margin + start + text + end]
        return [f"{margin}{start}(", margin + INDENT + text, f"{margin})"]
    inner = [margin + INDENT + ", ".join(name + text_of(each) for name, each in items)]
    if len(inner[0]) > WIDTH or not isinstance(node, ast.Call):
        inner = [line for name, each in items for line in lines_of(name, each, depth + 1, ",")]
    return [margin + start + opening, *inner, margin + closing + end]


def definition(name: str, parameters: Iterable[str], returns: str) -> list[str]:
    """Return the first lines of a method."""
    listed, end = ["self", *parameters], f") -> {returns}:"
    if len(line := f"{INDENT}def {name}({', '.join(listed)}{end}") <= WIDTH:
        return [line]
    inner = [2 * INDENT + ", ".join(listed)]
    if len(inner[0]) > WIDTH:
        inner = [f"{2 * INDENT}{each}," for each in listed]
    return [f"{INDENT}def {name}(", *inner, INDENT + end]
