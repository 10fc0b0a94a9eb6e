"""Applies the rules to a model's graphs, and refuses all that they cannot convert at once."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from neutral_train.errors import ConversionError
from neutral_train.utils.checks import listing
from neutral_train.utils.text import printable
from neutral_train_convert.export import Export
from neutral_train_convert.graph import Edge, Graph, Node, parse_graph, share_nodes
from neutral_train_convert.inputs import input_ranks
from neutral_train_convert.open_lengths import bind_open_lengths
from neutral_train_convert.operator import USERS_RULES, Operator, Unsupported
from neutral_train_convert.program import PLACEHOLDER, Branch, Layer, Program, Statement, Value
from neutral_train_convert.rules import BUILT_IN
from neutral_train_convert.writing.formatting import parse


class Written(NamedTuple):
    """What the rules wrote for each node, before anything is dropped, shared or folded."""

    graphs: list[Graph]
    outputs: dict[Node, list[Value]]  # Each node comes after those that it uses.
    statements: list[Statement]
    layers: dict[str, Layer]
    helpers: list[Callable[..., Any]]


def _graphs(export: Export) -> list[Graph]:
    parsed = (parse_graph(text, export.origin) for text in export.graphs.values())
    first, *others = map(bind_open_lengths, parsed)
    return [first, *(share_nodes(first, other) for other in others)]


def apply_rules(export: Export) -> Written:
    graphs = _graphs(export)
    done = _Translation(export, graphs)
    helpers = [helper for op in done._operators.values() for helper in op._helpers]
    # An input that no graph takes may still be asked for its device.
    outputs = {Node("null", name, {}, []): [value] for name, value in done._inputs.items()}
    return Written(graphs, outputs | done._outputs, done._statements, done._layers, helpers)


def translate(export: Export) -> Program:
    graphs = _graphs(export)
    translation = _Translation(export, graphs)
    returned = [
        _expression(export.structures.get(mode), [translation.value_at(e) for e in graph.outputs])
        for mode, graph in zip(export.graphs, graphs, strict=True)
    ]
    return translation.program(list(dict.fromkeys(returned)))


def _expression(structure: Any, values: list[Value]) -> str:
    if structure is None:
        structure = 0 if len(values) == 1 else list(range(len(values)))
    if isinstance(structure, int):
        return "None" if structure < 0 else str(values[structure])
    return f"({''.join(f'{_expression(each, values)}, ' for each in structure)})"


class _Translation:
    def __init__(self, export: Export, graphs: list[Graph]) -> None:
        self._export = export
        self._inputs: dict[str, Value] = {}
        self._weights: dict[str, Value] = {}
        self._outputs: dict[Node, list[Value]] = {}
        self._operators: dict[Node, Operator] = {}
        self._statements: list[Statement] = []
        self._layers: dict[str, Layer] = {}
        nodes = list(dict.fromkeys(node for graph in graphs for node in graph.nodes))
        self._add_variables(nodes, input_ranks(export, graphs))
        for node in nodes:
            if not node.is_variable:
                self._apply_rule(node)

    def _add_variables(self, nodes: list[Node], ranks: Mapping[str, int]) -> None:
        export = self._export
        self._inputs = {name: Value(ranks.get(name)) for name in export.inputs}
        for node in (node for node in nodes if node.is_variable):
            name, array = node.name, export.weights.get(node.name)
            if array is not None:
                value = Value(array.ndim, array.dtype.kind != "f", array.shape, name)
                self._outputs[node] = [self._weights.setdefault(name, value)]
            else:
                self._outputs[node] = [self._inputs.setdefault(name, Value(ranks.get(name)))]

    def value_at(self, edge: Edge) -> Value:
        node, index = edge
        if index < len(self._outputs[node]):
            return self._outputs[node][index]
        known = self._outputs[node][0]
        was_refused = any(each.problem for each in self._statements if each.node is node)
        placeholder = Value()
        problem = None if was_refused else f"with its output {index} in use"
        self._statements.append(Statement([placeholder], str(known), node, problem))
        return placeholder

    def _apply_rule(self, node: Node) -> None:
        inputs = [self.value_at(edge) for edge in node.inputs]
        op = self._operators[node] = Operator(node, inputs, next(iter(self._inputs.values()), None))
        try:
            self._outputs[node] = self._results_of(op, node)
        except Unsupported as error:
            self._outputs[node] = [Value(_made_by=(node.op, inputs))]
            uses = " ".join(map(str, inputs))
            self._statements.append(Statement(self._outputs[node], uses, node, str(error)))
            return
        self._statements += op._statements
        self._layers.update({layer.placeholder: layer for layer in op._layers})

    def _results_of(self, op: Operator, node: Node) -> list[Value]:
        apply = USERS_RULES.get(node.rule_name) or BUILT_IN.get(node.rule_name)
        if apply is None:
            raise Unsupported("has no rule")
        op.ignore("op_type")
        try:
            result = apply(op)
        except (IndexError, ValueError, TypeError, ZeroDivisionError) as error:
            raise Unsupported(f"with inputs or attributes that do not fit it ({error})") from error
        if op._unread:
            raise op.refusal(*sorted(op._unread))
        result = op.result(result) if isinstance(result, str) else result
        try:
            for statement in op._statements:
                parse(statement.expression)
        except SyntaxError:
            raise Unsupported(f"has a rule that wrote {statement.expression!r:.60}") from None
        if not isinstance(result, (Value, list, tuple)):
            raise Unsupported("has a rule that returns no expression")
        return [result] if isinstance(result, Value) else list(result)

    def program(self, returned: list[str]) -> Program:
        needs = [self._needed_for(expression) for expression in returned]
        live = [each for each in self._statements if any(each in need for need in needs)]
        _refuse(live, self._export.origin)
        shared = {each for each in live if all(each in need for need in needs)}
        branches = [
            Branch([each for each in live if each in need and each not in shared], expression)
            for need, expression in zip(needs, returned, strict=True)
        ]
        layers = self._distinct_layers(live)
        mentioned = set(PLACEHOLDER.findall(" ".join([*returned, *(s.expression for s in live)])))
        in_layers = {name for layer in layers.values() for name in layer.weights.values()}
        operators = [self._operators[each.node] for each in live]
        # An input that only a loss took, such as a label, is none of the converted model's.
        declared = self._export.inputs
        return Program(
            {n: v for n, v in self._inputs.items() if str(v) in mentioned or n in declared},
            [each for each in live if each in shared],
            branches,
            layers,
            {n: v for n, v in self._weights.items() if str(v) in mentioned or n in in_layers},
            list(dict.fromkeys(helper for op in operators for helper in op._helpers)),
            list(dict.fromkeys(note for op in self._operators.values() for note in op._notes)),
        )

    def _needed_for(self, expression: str) -> set[Statement]:
        wanted, needed = set(PLACEHOLDER.findall(expression)), set()
        for statement in reversed(self._statements):
            if not wanted.isdisjoint(map(str, statement.results)):
                needed.add(statement)
                wanted.update(statement.mentions())
        return needed

    def _distinct_layers(self, statements: list[Statement]) -> dict[str, Layer]:
        """A block that is called twice stays one layer."""
        firsts: dict[Any, Layer] = {}
        for statement in statements:
            for layer in filter(None, map(self._layers.get, statement.mentions())):
                key = repr((layer.kind, layer.arguments, layer.weights)) if layer.weights else layer
                first = firsts.setdefault(key, layer)
                statement.expression = re.sub(rf"\b{layer}\b", str(first), statement.expression)
        return {layer.placeholder: layer for layer in firsts.values()}


def _refuse(statements: Iterable[Statement], origin: str) -> None:
    nodes = defaultdict(list)
    for each in statements:
        if each.problem is not None:
            nodes[f"{each.node.rule_name} {each.problem}"].append(each.node.name)
    if nodes:
        lines = [printable(f"{what} (at {listing(names, 3)})") for what, names in nodes.items()]
        advice = "`neutral_train_torch.convert.rule` adds a rule of your own."
        if any("quantize" in what for what in nodes):
            advice = "Int8 graphs are not converted: use the float model that was quantized."
        raise ConversionError(
            "\n  ".join([f"{origin} cannot be converted exactly:", *lines]) + f"\n{advice}"
        )
