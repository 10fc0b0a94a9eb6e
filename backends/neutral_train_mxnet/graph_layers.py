"""Runs a `SymbolBlock` operator by operator, so that the tools see layers in it."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import mxnet as mx
from mxnet import autograd, nd, sym

from neutral_train_mxnet.blocks import Block, Parameter
from neutral_train_mxnet.graphs import Json, to_json, to_symbol
from neutral_train_mxnet.substitution.provenance import listed
from neutral_train_mxnet_entry.symbol_json import append, pruned

Edge = tuple[int, int]  # A node's number, and which of its outputs.

_RANDOM = re.compile("random|sample|shuffle|Dropout|_npi_(uniform|normal)")
_RECURRENT = re.compile(r"[lr]\d+_[ih]2h_(weight|bias)$")
_ROLES = {  # Of an operator's inputs after its first.
    re.compile(r"(Dec|C)onvolution(_v1)?|FullyConnected|.*Embedding"): ("weight", "bias"),
    re.compile(r"_contrib_DeformableConvolution"): ("offset", "weight", "bias"),
    re.compile(r".*ModulatedDeformableConvolution"): ("offset", "mask", "weight", "bias"),
    re.compile(r".*Norm(_v1)?"): ("gamma", "beta", "running_mean", "running_var"),
}


class Operation:
    """An operator with its weights, and with whatever is computed from weights alone for it."""

    def __init__(self, graph: "SplitGraph", number: int) -> None:
        self._graph, self.number = graph, number
        self.node: Json = graph.nodes[number]
        self.edges = [(n, k) for n, k, *_ in self.node["inputs"] if n not in graph.fixed]
        self.weights: dict[str, Parameter] = {}
        roles = next((r for kind, r in _ROLES.items() if kind.fullmatch(self.node["op"])), ())
        for slot, entry in enumerate(self.node["inputs"]):
            found = graph.fixed.get(entry[0], [])
            for parameter in found:
                recurrent = _RECURRENT.search(parameter.name)
                role = roles[slot - 1] if 0 < slot <= len(roles) and len(found) == 1 else None
                role = role or (recurrent[0] if recurrent else "weight")
                self.weights[parameter.name if role in self.weights else role] = parameter

    @cached_property
    def _symbol(self) -> sym.Symbol:
        nodes, inputs = self._graph.nodes, []
        count, names = len(nodes), iter(range(len(self.edges)))
        for entry in self.node["inputs"]:
            is_fixed = entry[0] in self._graph.fixed
            inputs.append(entry if is_fixed else append(nodes, "null", f"input {next(names)}"))
        nodes.append({**self.node, "inputs": inputs})
        heads = [[len(nodes) - 1, k, 0] for k in self._graph.used[self.number]]
        part = pruned(self._graph.content, heads)
        del nodes[count:]
        symbol = to_symbol(part)
        return symbol.as_np_ndarray() if self._graph.is_numpy else symbol

    @cached_property
    def _compiled(self) -> Any:
        return nd.CachedOp(self._symbol)

    def __call__(self, *inputs: Any) -> Any:
        given = {f"input {n}": each for n, each in enumerate(inputs)}
        if inputs and isinstance(inputs[0], sym.Symbol):
            parts = list(self._symbol(**given))
            return parts[0] if len(parts) == 1 else parts
        parameters = self._graph.parameters
        names = self._symbol.list_inputs()
        return self._compiled(*(given[n] if n in given else parameters[n].data() for n in names))


class SplitGraph:
    """`layers` holds an operation for each path, or nothing if the graph runs only as a whole.

    An operation that is repeated with the same weights is one layer, called several times.
    """

    def __init__(self, block: Block) -> None:
        inputs, self.symbol = block._cached_graph
        self.is_numpy = isinstance(self.symbol, sym.numpy._Symbol)
        self.content = to_json(self.symbol)
        self.nodes: list[Json] = self.content["nodes"]
        self.parameters: Mapping[str, Parameter] = block.params
        self._inputs = [each.name for each in inputs]
        self._heads = [(n, k) for n, k, *_ in self.content["heads"]]
        self.fixed: dict[int, list[Parameter]] = {}  # What no input reaches, with its weights.
        used: list[set[int]] = [set() for _ in self.nodes]
        for n, k in self._heads:
            used[n].add(k)
        outputs = {n for n, _ in self._heads}
        for number, node in enumerate(self.nodes):
            node.setdefault("attrs", {})
            sources = [entry[0] for entry in node["inputs"]]
            for n, k, *_ in node["inputs"]:
                used[n].add(k)
            if node["op"] == "null":
                if node["name"] not in self._inputs:
                    self.fixed[number] = [self.parameters[node["name"]]]
            elif all(n in self.fixed for n in sources) and not (
                _RANDOM.search(node["op"]) or number in outputs
            ):
                self.fixed[number] = list(dict.fromkeys(p for n in sources for p in self.fixed[n]))
        self.used = [sorted(each) for each in used]
        self.layers: dict[str, Operation] = {}
        self._calls: list[tuple[str, Operation]] = []
        if not any(map(_has_an_open_shape, self.nodes)):
            self._name_the_layers()

    def _name_the_layers(self) -> None:
        paths: dict[object, str] = {}
        taken: Counter[str] = Counter()
        for number, node in enumerate(self.nodes):
            if node["op"] != "null" and number not in self.fixed:
                operation = Operation(self, number)
                weights = tuple(operation.weights.values())
                key = (node["op"], str(node["attrs"]), weights) if weights else number
                if key not in paths:
                    name = node["name"].replace(".", "_") or node["op"]
                    taken[name] += 1
                    paths[key] = name if taken[name] == 1 else f"{name}#{taken[name]}"
                    self.layers[paths[key]] = operation
                self._calls.append((paths[key], operation))

    def run(self, inputs: Sequence[Any], call: Callable[[str, Operation, Any], Any]) -> list[Any]:
        """`call` runs each operation, given its path and its inputs."""
        given = dict(zip(self._inputs, inputs, strict=True))
        is_symbolic = isinstance(inputs[0], sym.Symbol)
        values: dict[Edge, Any] = {}
        for number, node in enumerate(self.nodes):
            if node["op"] == "null" and node["name"] in given:
                values[number, 0] = given[node["name"]]
        for number, _ in self._heads:
            for parameter in self.fixed.get(number, ()):  # A weight is itself an output.
                values[number, 0] = parameter.var() if is_symbolic else parameter.data()
        uses = Counter([*self._heads, *(edge for _, each in self._calls for edge in each.edges)])
        with mx.current_context() if is_symbolic else inputs[0].ctx:
            for path, operation in self._calls:
                if is_symbolic and not operation.edges:
                    results = list(operation._symbol)
                else:
                    results = [*listed(call(path, operation, [values[e] for e in operation.edges]))]
                edges = ((operation.number, k) for k in self.used[operation.number])
                values.update(zip(edges, results, strict=True))
                for edge in operation.edges:
                    uses[edge] -= 1
                    if not uses[edge]:
                        del values[edge]
        return [values[edge] for edge in self._heads]


def _has_an_open_shape(node: Json) -> bool:
    """A state of zeros may leave its batch size to the layers after it. That needs the whole."""
    shape = node["attrs"].get("shape", "")
    return node["op"] != "null" and not node["inputs"] and bool(re.search(r"(?<!\d)0|-1", shape))


def without_dropout(graph: Json) -> Json:
    """Each node keeps its rate as a mark, for `dropout_rate`."""
    for node in graph["nodes"]:
        if node["op"] in ("Dropout", "RNN"):
            settings = node.setdefault("attrs", {})
            settings.setdefault("__p__", settings.get("p", "0" if node["op"] == "RNN" else "0.5"))
            settings["p"] = "0"
            if node["op"] == "Dropout":  # So that no substitute is built for it.
                settings["cudnn_off"] = "True"
    return graph


def dropout_rates(graph: Json) -> list[float]:
    """Those that a graph from `without_dropout` would have applied in the present mode."""
    every = (node["attrs"] for node in graph["nodes"] if node["op"] == "Dropout")
    used = (each for each in every if autograd.is_training() or each.get("mode") == "always")
    return list(filter(None, (float(each["__p__"]) for each in used)))
