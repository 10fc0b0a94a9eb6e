"""Lays expressions out as ruff would, within its default width."""

import ast
from collections.abc import Iterable

WIDTH = 88
INDENT = "    "


def parse(expression: str) -> ast.expr:
    return ast.parse(expression, mode="eval").body


def text_of(node: ast.expr) -> str:
    return ast.unparse(node).replace("'", '"').replace(" n:n + 1", " n : n + 1")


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
    elif isinstance(node, ast.ListComp) and len(node.generators) == 1:
        element = text_of(node.elt)
        parts = [text[1:-1]]
        if len(margin + INDENT + parts[0]) > WIDTH:
            parts = [element, parts[0].removeprefix(f"{element} ")]
        return [f"{margin}{start}[", *(margin + INDENT + p for p in parts), f"{margin}]{end}"]
    if start.endswith(" = ") and "," in start and len(f"{margin}{start}(") > WIDTH:
        targets = [f"{margin}{INDENT}{name}," for name in start.removesuffix(" = ").split(", ")]
        return [f"{margin}(", *targets, *lines_of(") = ", node, depth, end)]
    if not items or len(margin + start + opening) > WIDTH:
        if end or len(margin + INDENT + text) > WIDTH:
            return [margin + start + text + end]
        return [f"{margin}{start}(", margin + INDENT + text, f"{margin})"]
    inner = [margin + INDENT + ", ".join(name + text_of(each) for name, each in items)]
    is_a_list = not isinstance(node, ast.Call) or opening in ("nn.Sequential(", "super().__init__(")
    if len(inner[0]) > WIDTH or is_a_list:
        comma = "," * (is_a_list or len(items) > 1)
        inner = [line for name, each in items for line in lines_of(name, each, depth + 1, comma)]
    return [margin + start + opening, *inner, margin + closing + end]


def statement(target: str, node: ast.expr, depth: int) -> list[str]:
    """Assign to a variable. A chain of methods that is too long takes several statements."""
    is_long = len(f"{INDENT * depth}{target} = {text_of(node)}") > WIDTH and target.isidentifier()
    if is_long and isinstance(node, ast.Call) and isinstance(method := node.func, ast.Attribute):
        arguments = (n for each in (*node.args, *node.keywords) for n in ast.walk(each))
        is_free = not any(isinstance(n, ast.Name) and n.id == target for n in arguments)
        if is_free and isinstance(method.value, ast.Call):
            last = ast.Call(ast.Attribute(ast.Name(target), method.attr), node.args, node.keywords)
            return [*statement(target, method.value, depth), *statement(target, last, depth)]
    return lines_of(f"{target} = ", node, depth)


def definition(name: str, parameters: Iterable[str], returns: str) -> list[str]:
    """Return the first lines of a method."""
    listed, end = ["self", *parameters], f") -> {returns}:"
    if len(line := f"{INDENT}def {name}({', '.join(listed)}{end}") <= WIDTH:
        return [line]
    inner = [2 * INDENT + ", ".join(listed)]
    if len(inner[0]) > WIDTH:
        inner = [f"{2 * INDENT}{each}," for each in listed]
    return [f"{INDENT}def {name}(", *inner, INDENT + end]
