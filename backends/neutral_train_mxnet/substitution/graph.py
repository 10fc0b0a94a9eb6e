"""Applies rules to the nodes of a graph. The nodes that no rule replaces stay as they are."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from mxnet import MXNetError, sym

from neutral_train.errors import UsageError
from neutral_train_mxnet.graphs import Json, to_json, to_symbol
from neutral_train_mxnet.substitution import heads
from neutral_train_mxnet.substitution.call import Call, Rule, Value
from neutral_train_mxnet.substitution.heads import Prediction

Entry = tuple[int, int]  # A node's number, and which of its outputs.

_CONTROL_FLOW = ("_foreach", "_while_loop", "_cond")


class Inputs(NamedTuple):
    """What is known of a graph's variables, by name."""

    dtypes: Mapping[str, Any]
    predictions: Mapping[str, Prediction | None]
    is_leaf: Callable[[str], bool]


class GraphRewrite:
    """Holds the new `graph`, or None if no rule applied, and the mark of each output."""

    def __init__(
        self, graph: Json, rules: Mapping[str, Rule], inputs: Inputs, on_cpu: bool
    ) -> None:
        self._old, self._rules, self._inputs, self._on_cpu = graph, rules, inputs, on_cpu
        self._uses = Counter(entry[0] for node in graph["nodes"] for entry in node["inputs"])
        self._nodes: list[Json] = []
        self._moved: dict[int, int] = {}
        self._replaced: dict[Entry, list[int]] = {}
        self._marks: dict[int, Prediction | None] = {}
        self._is_changed = False
        with mx.name.NameManager():  # Or the user's next symbols would be numbered differently.
            for number, node in enumerate(graph["nodes"]):
                self._add(number, node)
        self.predictions = [self._marks[entry[0]] for entry in graph["heads"]]
        self.graph = self._assembled() if self._is_changed else None

    def _assembled(self) -> Json:
        return {
            "nodes": self._nodes,
            "arg_nodes": [n for n, node in enumerate(self._nodes) if node["op"] == "null"],
            "heads": [self._new(entry) for entry in self._old["heads"]],
            "attrs": self._old.get("attrs", {}),
        }

    def _new(self, entry: list[int]) -> list[int]:
        return self._replaced.get((entry[0], entry[1])) or [self._moved[entry[0]], *entry[1:]]

    def _add(self, number: int, node: Json) -> None:
        operator, inputs = node["op"], [self._new(entry) for entry in node["inputs"]]
        marks = [self._marks[entry[0]] for entry in node["inputs"]]
        self._marks[number] = (
            self._inputs.predictions.get(node["name"])
            if operator == "null"
            else heads.follow(operator, node.get("attrs", {}), marks)
        )
        if operator in self._rules:
            call = self._call(node)
            self._marks[number] = heads.prediction_from(call)
            if (outputs := self._rules[operator](call)) is not None:
                for n, entry in enumerate(self._splice(outputs, node["name"], inputs)):
                    self._replaced[number, n] = entry
                return
        node = {**node, "inputs": inputs}
        if operator in _CONTROL_FLOW:
            node["subgraphs"] = [self._body(body, node["name"]) for body in node["subgraphs"]]
        self._moved[number] = len(self._nodes)
        self._nodes.append(node)

    def _call(self, node: Json) -> Call:
        def is_leaf(position: int) -> bool:
            number = node["inputs"][position][0]
            source = self._old["nodes"][number]
            is_own_variable = source["op"] == "null" and self._uses[number] == 1
            return is_own_variable and self._inputs.is_leaf(source["name"])

        return Call(
            sym,
            node["op"],
            [sym.var(str(n)) for n in range(len(node["inputs"]))],
            {key: value for key, value in node.get("attrs", {}).items() if key[:2] != "__"},
            self._on_cpu,
            layer=lambda: node["name"],
            dtype=lambda: self._dtype(node["inputs"][0]),
            is_leaf=is_leaf,
        )

    def _dtype(self, entry: list[int]) -> str | None:
        part, known = to_symbol({**self._old, "heads": [entry]}), self._inputs.dtypes
        with suppress(MXNetError):
            given = {name: known[name] for name in part.list_inputs() if name in known}
            (dtype,) = part.infer_type_partial(**given)[1] or [None]
            return None if dtype is None else np.dtype(dtype).name
        return None

    def _splice(self, outputs: Value, name: str, inputs: Sequence[list[int]]) -> list[list[int]]:
        """Append a rule's nodes, with `inputs` in place of its numbered variables."""
        self._is_changed = True
        part = to_json(sym.Group(outputs) if isinstance(outputs, list) else outputs)
        numbers: dict[int, int] = {}

        def new(entry: list[int]) -> list[int]:
            source = part["nodes"][entry[0]]
            if source["op"] == "null":
                return inputs[int(source["name"])]
            return [numbers[entry[0]], *entry[1:]]

        for n, node in enumerate(part["nodes"]):
            if node["op"] != "null":
                numbers[n] = len(self._nodes)
                node.update(name=f"{name}_{node['name']}", inputs=list(map(new, node["inputs"])))
                self._nodes.append(node)
        return [new(entry) for entry in part["heads"]]

    def _body(self, body: Json, name: str) -> Json:
        inputs = Inputs(self._inputs.dtypes, {}, lambda _: False)
        rewritten = GraphRewrite(body, self._rules, inputs, self._on_cpu).graph
        if rewritten is None:
            return body
        # A body takes its inputs by position.
        if to_symbol(rewritten).list_inputs() != to_symbol(body).list_inputs():
            raise UsageError(
                f"{name} holds a loss head such as SoftmaxOutput, which cannot be given a true "
                "gradient inside a loop or a branch. Use its plain form, such as softmax."
            )
        self._is_changed = True
        return rewritten
