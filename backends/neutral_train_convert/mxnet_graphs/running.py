"""Runs a graph, or one operator of it, in MXNet on the CPU."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from mxnet import MXNetError, autograd, cpu, nd, sym

from neutral_train.errors import ConversionError
from neutral_train.utils.text import last_line, printable
from neutral_train_convert.checks.steps import Arrays, Key, key_of
from neutral_train_convert.graph import Edge, Graph, Node
from neutral_train_convert.mxnet_graphs.faults import comparable, is_random, needs_a_gpu
from neutral_train_convert.mxnet_graphs.mending import mended
from neutral_train_convert.mxnet_graphs.shapes import inferred, semantics_of
from neutral_train_mxnet.graphs import Json, to_json, to_symbol

_FLOAT32_BY_DEFAULT = ("topk", "argsort", "one_hot", "Embedding", "_zeros", "_ones", "_arange")


class CannotRun(ConversionError):
    pass


@contextmanager
def _running(graph: Json) -> Iterator[None]:
    try:
        with semantics_of(graph):
            yield
    except (MXNetError, ValueError, TypeError, IndexError, NotImplementedError) as error:
        with suppress(Exception):  # Other queued operators may have failed, and would raise later.
            nd.waitall()
        raise CannotRun(
            f"MXNet itself cannot run the graph on this input: {last_line(error)}"
        ) from error


def to_mxnet(tensor: torch.Tensor) -> nd.NDArray:
    values = tensor.detach().numpy()
    array = nd.empty(values.shape, cpu(), values.dtype)
    array._sync_copyfrom(values)  # `nd.array` would copy twice.
    return array


def to_torch(array: nd.NDArray) -> torch.Tensor:
    return torch.from_numpy(np.asarray(array.asnumpy()))


def _listed(results: Any) -> list[nd.NDArray]:
    return list(results) if isinstance(results, list) else [results]


class Reference:
    """A graph as MXNet itself reads it, with each of our nodes matched to one of its own."""

    def __init__(self, text: str, graph: Graph) -> None:
        if node := next(filter(needs_a_gpu, graph.nodes), None):
            raise ConversionError(
                f"{printable(node.name)} cannot be verified: MXNet trains an RNN with lengths or a "
                "projection on a GPU only. To convert it, give --no-verify, or `verify=False`."
            )
        with _running(json.loads(text)):
            self.content = to_json(sym.load_json(text))
        self.nodes: list[Json] = self.content["nodes"]
        _make_comparable(self.nodes)
        self.numbers: dict[Node, int] = {}
        self._match(graph.outputs)

    def _match(self, heads: Sequence[Edge]) -> None:
        """Follow both sides' edges from the outputs, so that a misread edge cannot pass."""
        waiting = [(heads, self.content["heads"], "the outputs")]
        while waiting:
            ours, theirs, where = waiting.pop()
            is_alike = len(ours) == len(theirs)
            for (node, output), (number, index, *_) in zip(ours, theirs, strict=False):
                entry = self.nodes[number]
                if node.is_variable:
                    is_alike &= (entry["op"], entry["name"]) == ("null", node.name)
                    continue
                if node not in self.numbers and entry["inputs"]:  # Ours may get one for a length.
                    waiting.append((node.inputs, entry["inputs"], f"the inputs of {node.name}"))
                is_alike &= (self.numbers.setdefault(node, number), output) == (number, index)
            if not is_alike:
                raise ConversionError(printable(f"MXNet reads {where} in another way than we do."))

    def values(
        self, edges: Sequence[Edge], given: Mapping[str, nd.NDArray], training: bool
    ) -> dict[Key, nd.NDArray]:
        """Run the whole graph. Return its variables, and the values of `edges`."""
        found = self._values(edges, given, training, {})
        # Zoneout drops out several arrays of ones, and those of one shape are like draws too.
        ones = {
            self.numbers[edge[0]]: repr((found[edge].shape, found[edge].dtype))
            for edge in edges
            if edge[0].op == "ones_like"
        }
        are_distinct = len(set(ones.values())) == len(ones)
        return found if are_distinct else self._values(edges, given, training, ones)

    def _values(
        self,
        edges: Sequence[Edge],
        given: Mapping[str, nd.NDArray],
        training: bool,
        ones: Mapping[int, str],
    ) -> dict[Key, nd.NDArray]:
        nodes, firsts = [], dict[str, int]()
        same: dict[int, int] = {}  # Like draws give the same values, so their order is no matter.
        for n, entry in enumerate(self.nodes):
            inputs = [[same[source], *rest] for source, *rest in entry["inputs"]]
            nodes.append(entry | {"inputs": inputs})
            call = ones.get(n) or repr((entry["op"], entry["attrs"], inputs))
            same[n] = firsts.setdefault(call, n) if is_random(entry["op"]) or n in ones else n
        places = {edge: (same[self.numbers[edge[0]]], edge[1]) for edge in edges}
        own = [(same[n], index) for n, index, *_ in self.content["heads"]]
        heads = list(dict.fromkeys([*own, *places.values()]))
        with _running(self.content), autograd.pause(train_mode=training):
            symbol = to_symbol(
                mended(self.content | {"nodes": nodes, "heads": [[*h, 0] for h in heads]})
            )
            names = symbol.list_inputs()
            variables = dict(given)
            if unknown := set(names) - given.keys():  # Such as a label that no output needs.
                shapes = inferred(symbol, {}, given) or {}
                is_wide = any(each.dtype == np.float64 for each in given.values())
                kind = "float64" if is_wide else "float32"
                variables |= {name: nd.zeros(shapes.get(name, 1), cpu(), kind) for name in unknown}
            results = _listed(nd.CachedOp(symbol)(*map(variables.get, names)))
            for each in results:
                each.wait_to_read()
        found = dict(zip(heads, results, strict=True))
        return dict([*variables.items(), *((edge, found[place]) for edge, place in places.items())])

    def part(self, outputs: Sequence[Edge], known: Mapping[Key, nd.NDArray]) -> "Part":
        """Cut out what gives `outputs` from the nearest variables and `known` edges."""
        nodes: list[Json] = []
        places: dict[Key | Node, int] = {}
        keys: dict[str, Key] = {}

        def place(edge: Edge, is_cut: bool) -> list[int]:
            item = key_of(edge) if is_cut else edge[0]
            if item not in places:
                entry: Json = {"op": "null", "inputs": [], "attrs": {}}
                if not is_cut:
                    entry = dict(self.nodes[self.numbers[edge[0]]])
                    if entry["inputs"]:
                        edges = edge[0].inputs
                        entry["inputs"] = [place(e, e[0].is_variable or e in known) for e in edges]
                    elif edge in known and entry["op"] in ("_zeros", "_ones", "_full"):
                        # Only the whole graph tells a length that was left open.
                        entry["attrs"] = entry["attrs"] | {"shape": str(known[edge].shape)}
                places[item] = len(nodes)
                nodes.append(entry | {"name": f"part{len(nodes)}"})
                if is_cut:
                    keys[nodes[-1]["name"]] = key_of(edge)
            return [places[item], 0 if is_cut else edge[1], 0]

        heads = [place(edge, False) for edge in outputs]
        variables = [n for n, entry in enumerate(nodes) if entry["op"] == "null"]
        graph = {"nodes": nodes, "arg_nodes": variables, "heads": heads}
        return Part(graph | {"attrs": self.content["attrs"]}, keys)


class Part:
    """One operator, with any that its rule took in."""

    def __init__(self, graph: Json, keys: Mapping[str, Key]) -> None:
        self.graph, self.keys = graph, keys
        self._compiled: dict[bool, tuple[Any, list[Key]]] = {}

    def _call(self, arrays: Mapping[Key, nd.NDArray], is_wide: bool) -> list[nd.NDArray]:
        if is_wide not in self._compiled:
            nodes = [_widened(each) if is_wide else each for each in self.graph["nodes"]]
            symbol = to_symbol(mended(self.graph | {"nodes": nodes}))
            order = [self.keys[name] for name in symbol.list_inputs()]
            self._compiled[is_wide] = nd.CachedOp(symbol) if order else _constant(symbol), order
        operator, order = self._compiled[is_wide]
        return _listed(operator(*map(arrays.get, order)))

    def outputs(self, given: Arrays, training: bool, float_type: torch.dtype) -> list[torch.Tensor]:
        with _running(self.graph), autograd.pause(train_mode=training):
            arrays = {key: to_mxnet(given[key]) for key in self.keys.values()}
            return list(map(to_torch, self._call(arrays, float_type == torch.float64)))

    def differentiated(
        self,
        given: Arrays,
        leaves: Sequence[Key],
        weighting: Sequence[torch.Tensor | None],
        float_type: torch.dtype,
    ) -> tuple[list[torch.Tensor], dict[Key, torch.Tensor]]:
        """Train once. Return the outputs, and each leaf's gradient or other input's new value."""
        with _running(self.graph):
            arrays = {key: to_mxnet(given[key]) for key in self.keys.values()}
            for key in leaves:
                arrays[key].attach_grad()
            with autograd.record():
                results = self._call(arrays, float_type == torch.float64)
            heads = [
                nd.zeros_like(y) if w is None else to_mxnet(w).astype(y.dtype, copy=False)
                for y, w in zip(results, weighting, strict=True)
            ]
            outputs = list(map(to_torch, results))
            autograd.backward(results, heads)
            nd.waitall()
            return outputs, {k: to_torch(a.grad if k in leaves else a) for k, a in arrays.items()}


def _constant(symbol: sym.Symbol) -> Callable[[], list[nd.NDArray]]:
    """A CachedOp needs an input, and `symbol.eval` prints a line of MXNet's each time."""
    operator = nd.CachedOp(sym.Group([symbol, sym.identity(sym.var("unused"))]))
    return lambda: operator(nd.zeros(1, cpu()))[:-1]


def _make_comparable(nodes: list[Json]) -> None:
    for entry in nodes:
        entry["attrs"] = comparable(entry["op"], entry.get("attrs", {}))
        for graph in entry.get("subgraphs", ()):
            _make_comparable(graph["nodes"])


def _widened(entry: Json) -> Json:
    if graphs := entry.get("subgraphs"):
        inner = [graph | {"nodes": list(map(_widened, graph["nodes"]))} for graph in graphs]
        return entry | {"subgraphs": inner}
    default = "float32" if entry["op"] in _FLOAT32_BY_DEFAULT else ""
    if entry["attrs"].get("dtype", default) != "float32":
        return entry
    return entry | {"attrs": entry["attrs"] | {"dtype": "float64"}}
