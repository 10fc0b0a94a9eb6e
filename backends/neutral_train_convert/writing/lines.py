"""The lines of a method: nests short steps, and names the values that are left."""

import ast
import copy
import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from neutral_train_convert.program import PLACEHOLDER
from neutral_train_convert.writing.blocks import ACTIVATIONS
from neutral_train_convert.writing.formatting import parse, text_of
from neutral_train_convert.writing.modules import Body
from neutral_train_convert.writing.names import Namespace, identifier

_CONSTANTS = {name: parse(f"torch.{name}") for name in ("inf", "nan")}  # As floats print.
_PLAIN = ("", "x", "y", "out", "data")  # Names that tell nothing.
_RESULTS = {
    **dict.fromkeys(["cat", "stack"], "joined"),
    **dict.fromkeys(["narrow", "chunk", "unbind"], "part"),
    **dict.fromkeys(["reshape", "flatten", "unsqueeze", "squeeze", "permute"], "reshaped"),
    **dict.fromkeys(["float", "double", "to"], "value"),
    "long": "indices",
    "where": "chosen",
    "softmax": "probabilities",
}
_LONGEST_LINE = 78  # Characters, without the indent.
_FAR = 3  # A tensor that is needed more lines later than this gets a name of its own.


@dataclass
class Line:
    results: Sequence[str]  # A return has none.
    expression: ast.expr
    section: int

    def uses(self) -> list[str]:
        names = (node.id for node in ast.walk(self.expression) if isinstance(node, ast.Name))
        return [name for name in names if PLACEHOLDER.fullmatch(name)]


def expression_of(text: str) -> ast.expr:
    return _with(parse(text), _CONSTANTS) if re.search(r"\b(inf|nan)\b", text) else parse(text)


def _with(expression: ast.expr, replacements: Mapping[str, ast.expr]) -> ast.expr:
    class Replacer(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return replacements.get(node.id, node)

    replaced: ast.expr = Replacer().visit(copy.deepcopy(expression))
    return replaced


def nested(lines: list[Line], body: Body) -> list[Line]:
    """Write a value into the line that follows, if nothing else uses it and it has no name."""
    counts = Counter(name for line in lines for name in line.uses())
    done: list[Line] = []
    for line in lines:
        outer = body.names.get(line.results[0], "") if line.results else ""
        is_a_list = not line.results and isinstance(line.expression, ast.Tuple)
        while done and len(done[-1].results) == 1 and done[-1].section == line.section:
            [name], inner = done[-1].results, done[-1].expression
            label = body.names.get(name) or body.hints.get(name, "") * is_a_list
            if counts[name] != 1 or name not in line.uses() or label not in (*_PLAIN, outer):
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
            whole = f"{line.results[0] if line.results else 'ret.'} = {text_of(merged)}"
            text = PLACEHOLDER.sub(lambda match: body.names.get(match[0], "unnamed"), whole)
            is_long = len(text) > _LONGEST_LINE - 4 * (line.section == 1) or text.count("self.") > 2
            if now != name and (starts_a_layer or is_long or " for " in now):
                break
            done.pop()
            line.expression = merged
        done.append(line)
    return done


def _is_norm(call: str) -> bool:
    return bool(re.search("bn|norm", call.partition("(")[0]))


class _Variables:
    """Hands out names, and takes them back when their values are needed no more."""

    def __init__(self, reserved: Collection[str]) -> None:
        self._space = Namespace.of_a_function(reserved)
        self._all: dict[str, list[str]] = defaultdict(list)  # By the name that was wanted.
        self._free: dict[str, list[int]] = defaultdict(list)
        self._held: dict[str, tuple[str, int]] = {}

    def is_free(self, wanted: str) -> bool:
        return not self._all[wanted] or self._free[wanted][:1] == [0]

    def take(self, value: str, wanted: str) -> str:
        names, free = self._all[wanted], self._free[wanted]
        number = heapq.heappop(free) if free else len(names)
        if number == len(names):
            names.append(self._space.claim(wanted))
        self._held[value] = wanted, number
        return names[number]

    def release(self, value: str) -> None:
        if value in self._held:
            wanted, number = self._held.pop(value)
            heapq.heappush(self._free[wanted], number)


def variable_names(lines: list[Line], body: Body, reserved: Collection[str]) -> dict[str, str]:
    """The author's names first. Else a value is called after what it becomes or what made it."""
    last_use = {name: n for n, line in enumerate(lines) for name in line.uses()}
    wanted = {key: identifier(name, "value") for key, name in body.names.items() if name != "_"}
    for n in reversed(range(len(lines) - 1)):
        made, following = lines[n].results, lines[n + 1].results
        is_a_step = len(made) == len(following) == 1 and last_use.get(made[0]) == n + 1
        if is_a_step and following[0] in wanted and "self." not in text_of(lines[n + 1].expression):
            wanted.setdefault(made[0], wanted[following[0]])
    # The items of a long list, or of a tuple that is returned, read better with names.
    nodes = [(line, node) for line in lines for node in ast.walk(line.expression)]
    listed = {k for _, e in nodes if isinstance(e, ast.List) and len(e.elts) > 3 for k in _items(e)}
    outputs = {
        k for line, e in nodes if isinstance(e, ast.Tuple) and not line.results for k in _items(e)
    }
    variables, names = _Variables(reserved), {}
    for key in body.parameters:
        names[key] = variables.take(
            key, wanted.get(key) or next(filter(variables.is_free, "xy"), "x")
        )
    for n, line in enumerate(lines):
        for key in line.uses():
            if last_use[key] == n:
                variables.release(key)
        for key in line.results:
            if key not in last_use:
                names[key] = "_"
                continue
            is_an_output = key in outputs and (key in body.hints or last_use[key] > n + 1)
            is_near = last_use[key] - n <= _FAR and not is_an_output and key not in listed
            short = next(filter(variables.is_free, "xy"), None) if is_near else None
            if isinstance(line.expression, ast.ListComp):
                short = wanted[key] = "parts"
            label = wanted.get(key) or short or _description(line, body.hints.get(key, ""))
            names[key] = variables.take(key, label)
    return names


def _items(node: ast.List | ast.Tuple) -> list[str]:
    return [each.id for each in node.elts if isinstance(each, ast.Name)]


def _description(line: Line, hint: str) -> str:
    """The line's last layer, or the graph's name for its result, or its last operation."""
    text = text_of(line.expression)
    if layer := re.search(r"self\.([\w.\[\]]+)\(", text):
        is_last = text.startswith(("self.", *ACTIVATIONS)) and len(line.results) == 1
        hint = layer[1] if is_last or not hint else hint
    node = line.expression
    if not hint and isinstance(node, ast.Call):
        operation = text_of(node.func).rpartition(".")[2]
        hint = _RESULTS.get(operation, f"{operation}_out")
    words = {ast.Add: "total", ast.Sub: "difference", ast.Mult: "product", ast.Div: "ratio"}
    if not hint and isinstance(node, ast.BinOp):
        hint = words.get(type(node.op), "")
    kinds = {ast.Subscript: "part", ast.Compare: "mask"}
    return identifier(hint or kinds.get(type(node), "value"), "value")
