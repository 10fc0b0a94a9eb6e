"""Writes a `forward` method: nests short steps, and reuses a few variable names."""

import ast
import copy
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from neutral_train_convert.blocks import ACTIVATIONS
from neutral_train_convert.formatting import INDENT, definition, lines_of, parse, text_of
from neutral_train_convert.names import Namespace, identifier
from neutral_train_convert.program import PLACEHOLDER, Branch, Statement

_SHORT_NAMES = "xyzuvw"
_CONSTANTS = {name: parse(f"torch.{name}") for name in ("inf", "nan")}  # As floats print.
_LONGEST_NESTING = 68  # Characters.
_FAR = 6  # A tensor that is needed more lines later than this gets a name of its own.


@dataclass
class _Line:
    results: list[str]  # A return has none.
    expression: ast.expr
    section: int

    def uses(self) -> list[str]:
        names = (node.id for node in ast.walk(self.expression) if isinstance(node, ast.Name))
        return [name for name in names if PLACEHOLDER.fullmatch(name)]


def _with(expression: ast.expr, replacements: Mapping[str, ast.expr]) -> ast.expr:
    class Replacer(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return replacements.get(node.id, node)

    replaced: ast.expr = Replacer().visit(copy.deepcopy(expression))
    return replaced


def forward_method(
    inputs: Mapping[str, str],
    shared: Sequence[Statement],
    branches: Sequence[Branch],
    attributes: Mapping[str, str],
    helpers: Iterable[str],
) -> list[str]:
    """`inputs` and `attributes` map placeholders to labels, and to paths below `self`."""

    def line(results: Iterable[object], expression: str, section: int) -> _Line:
        named = PLACEHOLDER.sub(
            lambda m: f"self.{attributes[m[0]]}" if m[0] in attributes else m[0], expression
        )
        return _Line(list(map(str, results)), _with(parse(named), _CONSTANTS), section)

    lines = [line(each.results, each.expression, 0) for each in shared]
    for number, branch in enumerate(branches, len(branches) > 1):
        lines += [line(each.results, each.expression, number) for each in branch.statements]
        lines.append(line([], branch.returned, number))
    lines = _nested(lines)
    names = _variable_names(lines, inputs, Namespace.of_a_function([*helpers, *_SHORT_NAMES]))
    kinds = {"tuple" if each.returned.startswith("(") else "torch.Tensor" for each in branches}
    parameters = (f"{names[name]}: torch.Tensor" for name in inputs)
    text = definition("forward", parameters, " | ".join(sorted(kinds)))
    variables: dict[str, ast.expr] = {key: ast.Name(name) for key, name in names.items()}
    for section, group in itertools.groupby(lines, lambda each: each.section):
        text += [f"{2 * INDENT}if self.training:"] * (section == 1)
        for each in group:
            start = f"{', '.join(names[r] for r in each.results)} = " if each.results else "return "
            text += lines_of(start, _with(each.expression, variables), 2 + (section == 1))
    return text


def _nested(lines: list[_Line]) -> list[_Line]:
    counts = Counter(name for line in lines for name in line.uses())
    done: list[_Line] = []
    for line in lines:
        while done and len(done[-1].results) == 1 and done[-1].section == line.section:
            [name], inner = done[-1].results, done[-1].expression
            if counts[name] != 1 or name not in line.uses():
                break
            merged = _with(line.expression, {name: inner})
            # A line reads best as one layer, with its normalisation and its activation.
            before, now = text_of(inner), text_of(line.expression)
            is_complete = before.startswith(ACTIVATIONS) or ".clamp(" in before
            starts_a_layer = (
                "self." in before
                and now.startswith("self.")
                and (is_complete or before.count("self.") > 1 or not _is_norm(now))
            )
            text = PLACEHOLDER.sub("x", text_of(merged))
            if starts_a_layer or len(text) > _LONGEST_NESTING or text.count("self.") > 2:
                break
            done.pop()
            line.expression = merged
        done.append(line)
    return done


def _is_norm(call: str) -> bool:
    return bool(re.search("bn|norm", call.partition("(")[0]))


def _variable_names(
    lines: list[_Line], inputs: Mapping[str, str], space: Namespace
) -> dict[str, str]:
    last_use = {name: n for n, line in enumerate(lines) for name in line.uses()}
    names = {
        key: "x" if len(inputs) == 1 else space.claim(identifier(label, "input"))
        for key, label in inputs.items()
    }
    live = dict(names)
    for n, line in enumerate(lines):
        live = {key: name for key, name in live.items() if last_use.get(key, -1) > n}
        for key in line.results:
            free = [name for name in _SHORT_NAMES if name not in live.values()]
            layer = re.search(r"self\.(\w+)\(", text_of(line.expression))
            if key not in last_use:
                names[key] = "_"
            elif free and not (layer and last_use[key] - n > _FAR):
                names[key] = live[key] = free[0]
            else:
                names[key] = space.claim(f"{layer[1]}_out" if layer else "t", numbered=not layer)
    return names
