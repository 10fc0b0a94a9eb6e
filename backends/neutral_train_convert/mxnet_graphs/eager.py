"""Holds a trace to its live block, run on arrays.

A trace misses what `Parameter.data` does, branches that only arrays take, and Python's own draws
and state. Both sides are MXNet's kernels on the same values, so they agree all but exactly.
"""

import itertools
import random
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from mxnet import autograd, gluon, nd, util

from neutral_train.errors import ConversionError
from neutral_train.utils.text import last_line, printable
from neutral_train_convert.checks.differences import Mismatch, relative_error
from neutral_train_convert.checks.steps import Arrays, Key, key_of
from neutral_train_convert.export import Export
from neutral_train_convert.graph import Graph, Node, parse_graph
from neutral_train_convert.loop_body import BODY
from neutral_train_convert.mxnet_graphs.faults import ADJUSTED, comparable, is_random
from neutral_train_convert.mxnet_graphs.mending import mending
from neutral_train_convert.mxnet_graphs.running import Reference, to_mxnet, to_torch
from neutral_train_mxnet.blocks import Block, all_parameters, walk
from neutral_train_mxnet.graphs import names_by_handle

_LIMIT = 1e-4
_OF_A_NORM = 1e-2  # It magnifies its input's rounding, where a channel hardly varies.
_NAME_COUNTERS = ("_counter", "_init_counter")  # Of Gluon's recurrent cells.


def check_eager(
    export: Export,
    graph: Graph,
    reference: Reference,
    values: Mapping[Key, nd.NDArray],
    given: Arrays,
    training: bool,
) -> list[str]:
    """`values` are from a run of the trace on `given`. Return notes on what was left out."""
    block, mode = export.block, "training" if training else "evaluation"

    def refusal(what: str) -> ConversionError:
        return Mismatch(
            printable(
                f"{export.origin} does something in {mode} that its trace cannot hold: {what}. "
                "Write that with `F`'s operators in `hybrid_forward`, or switch it off for the "
                "conversion and add it to model.py by hand."
            )
        )

    weights = {
        each: values[each.name] for each in all_parameters(block).values() if each.name in given
    }
    draws = _Following(graph, values)
    with _unhybridized(block, weights), patch.object(nd.register, "_imperative_invoke", draws):
        before, state = _python_draws(), _state(block)
        try:
            with _noting_detach() as detached:
                outputs = _call(block, [given[name] for name in export.inputs], training)
        except Exception as error:  # The user's code may raise anything.
            return [
                f"The block does not run on arrays in {mode}, so only its trace was checked: "
                f"{last_line(error)}"
            ]
        if training and detached and not any(node.op == "BlockGrad" for node in graph.nodes):
            raise refusal("it calls `detach` on arrays only, which `F.stop_gradient` does on both")
        if _python_draws() != before:
            raise refusal("it draws random numbers in Python")
        if state != (state := _state(block)):  # It may only remember a shape.
            _call(block, [given[name] for name in export.inputs], training)
            if changed := [name for name, now in _state(block).items() if state.get(name) != now]:
                raise refusal(f"each call changes {changed[0]}")
    for parameter, array in weights.items():
        if parameter.grad_req != "null" and array.ndim > 1:  # State is not kept there.
            continue
        now = to_torch(array)
        if relative_error(now, given[parameter.name]) and (now != 1).any():  # As by `fix_gamma`.
            raise refusal(f"it writes to {parameter.name}")
    if len(outputs) != len(graph.outputs):
        raise refusal(f"on arrays it has {len(outputs)} outputs, not {len(graph.outputs)}")
    for n, (ours, edge) in enumerate(zip(outputs, graph.outputs, strict=True)):
        if training and n in export.logits:
            continue
        if (gap := relative_error(to_torch(values[key_of(edge)]), ours)) > _LIMIT:
            if _hides_draws(block, reference) and not draws.has_others:
                return [f"Only the trace was checked in {mode}: the block draws inside a subgraph."]
            cause = "draws that the trace lacks, such as weight dropout in `Parameter.data`"
            cause = cause if draws.has_others else "`Parameter.data`, or a branch on `F`"
            raise refusal(f"on arrays, output {n} is off by {gap:.1e}. Look for {cause}")
    return []


class _Following:
    """Stands in for MXNet's call of an operator, and repeats what the trace's run drew.

    A BatchNorm whose inputs agree gives the trace's result too, so that rounding cannot build up.
    """

    def __init__(self, graph: Graph, values: Mapping[Key, nd.NDArray]) -> None:
        self._invoke, self._values = mending(nd.register._imperative_invoke), values
        self._nodes = [node for node in graph.nodes if is_random(node.op) and (node, 0) in values]
        self._norms: dict[int, list[Node]] = defaultdict(list)  # By the id of their mean.
        for node in graph.nodes:
            if "BatchNorm" in node.op and len(node.inputs) == 5:
                self._norms[id(values.get(key_of(node.inputs[3])))].append(node)
        followed = itertools.chain(self._nodes, *self._norms.values())
        self._names = names_by_handle({"Dropout", *ADJUSTED, *(node.op for node in followed)})
        loops = (parse_graph(n.attributes[BODY], "") for n in graph.nodes if BODY in n.attributes)
        self._in_loops = [node for body in loops for node in body.nodes]
        self.has_others = False

    def __call__(
        self, handle: int, arrays: Any, keys: Any, texts: Any, out: Any, *rest: Any
    ) -> Any:
        if (name := self._names.get(handle)) is None:
            return self._invoke(handle, arrays, keys, texts, out, *rest)
        settings = comparable(name, dict(zip(keys, texts, strict=True)))
        result = self._invoke(handle, arrays, list(settings), list(settings.values()), out, *rest)
        nodes = self._norms[id(arrays[3])] if "BatchNorm" in name else self._nodes
        gaps = {node: self._gap(node, arrays, settings) for node in nodes if node.op == name}
        if min(gaps.values(), default=1) > _LIMIT:
            self.has_others |= is_random(name) and not any(
                node.op == name and str(node.attributes.get("p")) == str(settings.get("p"))
                for node in self._in_loops
            )
            return result
        node = min(gaps, key=gaps.__getitem__)
        own, traced = result[0] if isinstance(result, list) else result, self._values.get((node, 0))
        if not is_random(name) and (
            traced is None or relative_error(to_torch(own), to_torch(traced)) > _OF_A_NORM
        ):
            return result
        with autograd.pause():
            for n, each in enumerate(result if isinstance(result, (list, tuple)) else [result]):
                if (drawn := self._values.get((node, n))) is not None and drawn.shape == each.shape:
                    drawn.as_nd_ndarray().copyto(each.detach().as_nd_ndarray())
        return result

    def _gap(self, node: Node, arrays: Any, settings: Mapping[str, Any]) -> float:
        shared = settings.keys() & node.attributes.keys() - {"ctx", "dtype"}
        theirs = [self._values.get(key_of(edge)) for edge in node.inputs]
        if len(theirs) != len(arrays) or any(
            str(settings[k]) != node.attributes[k] for k in shared
        ):
            return 1
        pairs = ((a, b) for a, b in zip(arrays, theirs, strict=True) if b is not None)
        return max((relative_error(to_torch(a), to_torch(b)) for a, b in pairs), default=0)


@contextmanager
def _unhybridized(block: Block, weights: Mapping[Any, nd.NDArray]) -> Iterator[None]:
    """The block runs on the check's weights, so its own are left as they were."""
    with ExitStack() as stack:
        for _, each in walk(block):
            if getattr(each, "_active", False):
                stack.enter_context(patch.object(each, "_active", False))
        for parameter, array in weights.items():
            stack.callback(setattr, parameter, "_data", parameter._data)
            parameter._data = [_as_taken(array)] * len(parameter._data or [None])
        yield


@contextmanager
def _noting_detach() -> Iterator[list[str]]:
    """Yield the user's modules that call it. No output would show the gradient that it stops."""
    callers, detach = list[str](), nd.NDArray.detach

    def noted(array: nd.NDArray) -> nd.NDArray:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if not caller.startswith(("mxnet.", "neutral_train")):
            callers.append(caller)
        return detach(array)

    with patch.object(nd.NDArray, "detach", noted):
        yield callers


def _as_taken(array: nd.NDArray) -> nd.NDArray:
    return array.as_np_ndarray() if util.is_np_array() else array


def _call(block: Block, inputs: list[torch.Tensor], training: bool) -> list[torch.Tensor]:
    """As in tracing, a block may refuse to record, or refuse its last inputs in evaluation."""
    scopes = (autograd.record, autograd.pause) if training else (autograd.pause,)
    errors = []
    for count in range(len(inputs), 0, -1):
        for scope in scopes:
            try:
                with scope(train_mode=training):
                    result = block(*(_as_taken(to_mxnet(x)) for x in inputs[:count]))
                return list(_flattened(result))
            except Exception as error:
                errors.append(error)
    raise errors[0]


def _flattened(output: Any) -> Iterator[torch.Tensor]:
    if isinstance(output, (list, tuple)):
        for each in output:
            yield from _flattened(each)
    elif output is not None:
        yield to_torch(output)


def _python_draws() -> tuple[Any, ...]:
    _, keys, *rest = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), *rest


def _state(block: Block) -> dict[str, Any]:
    """The numbers and the random generators that the blocks hold."""
    state = {}
    for prefix, each in walk(block):
        for name, value in vars(each).items():
            if isinstance(value, np.random.RandomState):
                state[prefix + name] = repr(list(value.get_state())[2:])
            elif isinstance(value, np.random.Generator):
                state[prefix + name] = repr(value.bit_generator.state)
            elif isinstance(value, random.Random):
                state[prefix + name] = repr(value.getstate())
            elif isinstance(value, (int, float, np.number)) and name not in _NAME_COUNTERS:
                state[prefix + name] = repr(value)
    return state


def _hides_draws(block: Block, reference: Reference) -> bool:
    """Whether some draws are made where they cannot be repeated."""

    def draws(nodes: list[Any], is_hidden: bool) -> bool:
        return any(
            (is_hidden and is_random(node["op"]))
            or any(draws(graph["nodes"], True) for graph in node.get("subgraphs", ()))
            for node in nodes
        )

    return draws(reference.nodes, any(isinstance(b, gluon.SymbolBlock) for _, b in walk(block)))
