"""Looks inside a Gluon block."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

from neutral_train.backend.contracts import (
    Abstraction,
    Around,
    Array,
    Device,
    Form,
    GraphLayer,
    Inspector,
    Model,
    Shape,
)
from neutral_train.backend.helpers import attribute, leaves, map_leaves, remembered
from neutral_train_mxnet.blocks import Block, Parameter, all_parameters, distinct_parameters, walk
from neutral_train_mxnet.descriptions import describe, describe_node
from neutral_train_mxnet.graph_layers import Operation, SplitGraph, dropout_rates, without_dropout
from neutral_train_mxnet.graphs import Json, to_json, to_symbol, without_types
from neutral_train_mxnet.numpy_mode import in_users_mode, initialising_any_type
from neutral_train_mxnet.optimizer import has_no_gradient
from neutral_train_mxnet.substitution import substituting


def _built_in_activation(block: Block) -> Block | None:
    return block.act if isinstance(block, (nn.Dense, nn.conv_layers._Conv)) else None


class _Symbols(Abstraction):
    """Shapes without values."""

    def __init__(self, inputs: Sequence[Form], parameters: Mapping[str, Parameter]) -> None:
        variables = [mx.sym.var(f"input {n}", shape=form.shape) for n, form in enumerate(inputs)]
        self.inputs = in_users_mode(variables)
        self._names = {parameter.name: name for name, parameter in parameters.items()}
        self._settled: dict[str, Shape] = {}
        self._fresh = (f"output {n}" for n in itertools.count())
        # Inferring types fails where inferring shapes does not, so the model's type is assumed.
        types = (np.dtype(parameter.dtype or "float32").name for parameter in parameters.values())
        self._dtype = next(types, "float32")

    def forms(self, value: object) -> list[Form]:
        if not isinstance(value, mx.sym.Symbol):
            return []
        symbol: mx.sym.Symbol = value
        of_arguments, shapes, _ = symbol.infer_shape_partial()
        if not all(shapes) or any(min(shape) <= 0 for shape in shapes):
            raise NotImplementedError("MXNet cannot infer this shape.")
        for own_name, shape in zip(symbol.list_arguments(), of_arguments, strict=True):
            if own_name in self._names:
                self._settled[self._names[own_name]] = shape
        return [Form(shape, self._dtype) for shape in shapes]

    def detached(self, value: Any) -> Any:
        """Return variables of the same shapes. Else each layer would infer all before it again."""
        if not isinstance(value, mx.sym.Symbol):
            return value
        symbol: mx.sym.Symbol = value
        parts = [mx.sym.var(next(self._fresh), shape=form.shape) for form in self.forms(symbol)]
        whole = parts[0] if len(parts) == 1 else mx.sym.Group(parts)
        return whole.as_np_ndarray() if isinstance(symbol, mx.sym.numpy._Symbol) else whole

    def parameter_shapes(self) -> dict[str, Shape]:
        return self._settled


class MXNetInspector(Inspector):
    describe = staticmethod(describe)

    def __init__(self, model: Model) -> None:
        self._net = model.native
        self._symbols: _Symbols | None = None  # Inside `abstracted`.
        self._graphs: dict[Block, SplitGraph] = {}
        layers = self.layers().items()
        self._hybridized = {p: block for p, block in layers if getattr(block, "_active", False)}

    def layers(self) -> dict[str, Any]:
        first_paths: dict[Block, str] = {}
        for prefix, block in walk(self._net):
            first_paths.setdefault(block, prefix.removesuffix("."))
        return {path: block for block, path in first_paths.items()}

    def _imported(self) -> dict[Block, str]:
        """The blocks that hold a graph, each with the prefix of its layers' paths."""
        layers = self.layers().items()
        return {b: path and f"{path}." for path, b in layers if isinstance(b, gluon.SymbolBlock)}

    def _split(self, block: Block) -> SplitGraph:
        if block not in self._graphs or self._graphs[block].symbol is not block._cached_graph[1]:
            self._graphs[block] = SplitGraph(block)
        return self._graphs[block]

    def graph_layers(self) -> dict[str, GraphLayer]:
        names = {parameter: name for name, parameter in distinct_parameters(self._net).items()}
        return {
            prefix + path: GraphLayer(
                each.node["op"],
                partial(describe_node, each.node, each.weights),
                {role: names[parameter] for role, parameter in each.weights.items()},
            )
            for block, prefix in self._imported().items()
            for path, each in self._split(block).layers.items()
        }

    @contextmanager
    def intercepting(self, around: Around, split: bool = False) -> Iterator[None]:
        def call(path: str, forward: Callable[..., Any], then: Block | None, *args: Any) -> Any:
            # Gluon makes symbolic calls of its own, to find the shapes of deferred weights.
            if self._symbols is not None:
                output = map_leaves(self._symbols.detached, around(path, forward, args, {}))
            elif _has_symbols(args):
                output = forward(*args)
            else:
                if layers.get(path) in hybridized:
                    _initialise_as_when_hybridized(layers[path], args, hybridized)
                output = around(path, forward, args, {})
            return output if then is None else then(output)

        def by_layer(block: Block, *args: Any) -> Any:
            def run(path: str, operation: Operation, inputs: Any) -> Any:
                return call(imported[block] + path, operation, None, *inputs)

            is_gluons = self._symbols is None and _has_symbols(args)
            if is_gluons or block not in imported or not self._split(block).layers:
                return as_a_whole(block, *args)
            if self._symbols is None:
                _initialise_as_when_hybridized(block, args, hybridized)
            outputs = self._split(block).run(list(leaves(args)), run)
            return gluon.block._regroup(outputs, block._out_format)

        layers, imported, as_a_whole = self.layers(), self._imported(), gluon.SymbolBlock.forward
        hybridized = {block for block in layers.values() if getattr(block, "_active", False)}
        hidden = set() if split else set(map(_built_in_activation, layers.values()))
        with ExitStack() as undo:
            if imported:  # On the class, which is where a subclass's own `forward` looks.
                undo.enter_context(mock.patch.object(gluon.SymbolBlock, "forward", by_layer))
            for path, block in layers.items():
                if isinstance(block, gluon.HybridBlock):  # `hybridize(False)` drops the traces.
                    undo.enter_context(attribute(block, "_active", False))
                if (then := _built_in_activation(block) if split else None) is not None:
                    undo.enter_context(attribute(block, "act", None))
                if block not in hidden:
                    wrapped = partial(call, path, block.forward, then)
                    vars(wrapped)["__wrapped__"] = block.forward  # For `inspect.signature`.
                    undo.enter_context(attribute(block, "forward", wrapped))
            yield

    def _remembered(self) -> AbstractContextManager[object]:
        return remembered([*self.layers().values(), *distinct_parameters(self._net).values()])

    @contextmanager
    def scratch(self, float_type: str | None = None) -> Iterator[None]:
        with self._remembered(), initialising_any_type():
            for block in self.layers().values():
                if isinstance(block, gluon.HybridBlock):
                    block._active, block._cached_op = False, None
                    vars(block).pop("_call_cached_op", None)
                if float_type and isinstance(block, gluon.SymbolBlock):
                    _edit_graph(block, lambda graph: _in_type(graph, float_type))
                if float_type and isinstance(block, nn.Embedding):
                    block._kwargs["dtype"] = float_type
                if float_type and isinstance(block, gluon.rnn.rnn_layer._RNNLayer):
                    block._dtype = float_type  # Of the states that it starts from.
            with autograd.pause():
                for parameter in distinct_parameters(self._net).values():
                    _copy_arrays(parameter, float_type)
            yield

    @contextmanager
    def mode(self, training: bool, recording: bool) -> Iterator[None]:
        with substituting(), (autograd.record if recording else autograd.pause)(training):
            yield

    def freeze(self, names: Collection[str]) -> None:
        for name, parameter in all_parameters(self._net).items():
            if name in names:
                parameter.grad_req = "null"

    @contextmanager
    def without_dropout(self) -> Iterator[list[float]]:
        rates: list[float] = []

        def passing(data: Any = None, p: float = 0.5, mode: str = "training", **_: Any) -> Any:
            rates.extend([p] if p and (autograd.is_training() or mode == "always") else [])
            return data

        with ExitStack() as undo:
            for namespace in (nd, mx.sym):
                undo.enter_context(attribute(namespace, "Dropout", passing))
            for namespace in (mx.npx, nd.npx, mx.sym.npx):
                undo.enter_context(attribute(namespace, "dropout", passing))
            for block in self.layers().values():
                if isinstance(block, gluon.rnn.rnn_layer._RNNLayer):
                    undo.enter_context(attribute(block, "_dropout", 0))
                if isinstance(block, gluon.SymbolBlock):
                    undo.enter_context(remembered([block]))
                    graph = _edit_graph(block, without_dropout)
                    block.register_forward_pre_hook(
                        lambda *_, g=graph: rates.extend(dropout_rates(g))
                    )
            yield rates

    def compiled_paths(self) -> list[str]:
        blocks = self._hybridized.items()
        return [path for path, block in blocks if not isinstance(block, gluon.SymbolBlock)]

    @contextmanager
    def compiling(self, path: str) -> Iterator[None]:
        block = self._hybridized[path]
        with remembered([block]):
            block._clear_cached_op()
            block._active = True
            yield

    @contextmanager
    def abstracted(self, inputs: Sequence[Form]) -> Iterator[Abstraction]:
        parameters = distinct_parameters(self._net)
        symbols = _Symbols(inputs, parameters)
        with self._remembered(), attribute(self, "_symbols", symbols):
            for parameter in parameters.values():
                parameter._var = None  # It may date from before the shape was known.
            yield symbols

    def tap(self, array: Array) -> tuple[Array, Array]:
        handle = in_users_mode(nd.zeros(array.shape, array.ctx, array.dtype))
        handle.attach_grad()
        return array + handle, handle

    def gradients(
        self, loss: Array, taps: Sequence[Any] = ()
    ) -> tuple[dict[str, Array], list[Array | None]]:
        named = {n: p for n, p in distinct_parameters(self._net).items() if p._grad is not None}
        for parameter in named.values():
            parameter._data[0]._fresh_grad = False
        try:
            loss.backward(train_mode=autograd.is_training())
        except mx.MXNetError as error:
            if not has_no_gradient(error):
                raise
        reached = {name: p._grad[0] for name, p in named.items() if p._data[0]._fresh_grad}
        return reached, [tap.grad if tap._fresh_grad else None for tap in taps]

    def stored_gradients(self) -> dict[str, Array]:
        named = {n: p for n, p in distinct_parameters(self._net).items() if p._grad is not None}
        fresh = {name: p for name, p in named.items() if p._data[0]._fresh_grad}
        # An update clears the marks, and leaves the values.
        return {name: parameter._grad[0] for name, parameter in (fresh or named).items()}

    def devices(self) -> dict[str, Device]:
        named = distinct_parameters(self._net).items()
        devices = {name: p.list_ctx()[0] for name, p in named if p._data or p._deferred_init}
        for prefix, block in walk(self._net):
            held = vars(block).items()
            devices |= {prefix + k: v.ctx for k, v in held if isinstance(v, nd.NDArray)}
        return devices


def _has_symbols(args: Any) -> bool:
    return any(isinstance(leaf, mx.sym.Symbol) for leaf in leaves(args))


def _edit_graph(block: Block, edit: Callable[[Json], Json]) -> Json:
    inputs, symbol = block._cached_graph
    edited = to_symbol(graph := edit(to_json(symbol)))
    is_numpy = isinstance(symbol, mx.sym.numpy._Symbol)
    block._cached_graph = inputs, edited.as_np_ndarray() if is_numpy else edited
    block._clear_cached_op()
    return graph


def _in_type(graph: Json, float_type: str) -> Json:
    for node in graph["nodes"]:
        if node["op"] == "Embedding":
            node["attrs"]["dtype"] = float_type
    return without_types(graph)


def _initialise_as_when_hybridized(block: Block, args: Any, waiting: set[Block]) -> None:
    """A hybridized net draws all its deferred weights first, and only then any dropout."""
    waiting.difference_update(child for _, child in walk(block))
    if block._cached_op is None and any(p._deferred_init for p in block.collect_params().values()):
        block._build_cache(*args)
        block._clear_cached_op()


def _copy_arrays(parameter: Parameter, float_type: str | None) -> None:
    if float_type and np.dtype(parameter.dtype or "float32").kind == "f":
        parameter.dtype, parameter._var = np.dtype(float_type).type, None
    if parameter._grad_req == "add":
        parameter._grad_req = "write"
    if parameter._stype == "default":
        parameter._trainer = None
    if parameter._data is not None:
        parameter._data = [array.astype(parameter.dtype) for array in parameter._data]
        parameter._init_grad()
    elif not parameter._deferred_init:
        parameter.initialize()
