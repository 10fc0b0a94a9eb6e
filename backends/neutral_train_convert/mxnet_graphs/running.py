"""Runs a graph on the CPU, in a chosen float type and with nothing left to chance."""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from mxnet import MXNetError, autograd, cpu, nd, sym

from neutral_train.errors import ConversionError
from neutral_train.utils.text import last_line
from neutral_train_convert.export import Values
from neutral_train_convert.mxnet_graphs.faults import lacks_a_backward
from neutral_train_convert.mxnet_graphs.shapes import inferred
from neutral_train_convert.mxnet_graphs.ties import heads_after_ties
from neutral_train_mxnet.graphs import to_symbol

_AS_FLOATS = ("float16", "float32", "float64", "int64")  # Gluon's users pass indices as floats.
_FLOAT32_BY_DEFAULT = ("topk", "argsort", "one_hot", "Embedding", "_zeros", "_ones", "_arange")


def _rewritten(graph: str, float_type: str) -> dict[str, Any]:
    content: dict[str, Any] = json.loads(sym.load_json(graph).tojson())  # Today's spelling.
    for node in content["nodes"]:
        attributes = node.setdefault("attrs", {})
        attributes.pop("__dtype__", None)
        default = "float32" if node["op"] in _FLOAT32_BY_DEFAULT else ""
        if attributes.get("dtype", default).startswith("float"):
            attributes["dtype"] = float_type
        if node["op"] in ("Dropout", "RNN"):
            attributes["p"] = "0"
    return content


def _fix_the_draws(nodes: list[Any]) -> Values:
    """Turn random operators into variables. The PyTorch side puts in the same pattern."""
    values = {}
    for n, node in enumerate(nodes):
        if node["op"] in ("_random_uniform", "_random_normal"):
            settings = node["attrs"]
            shape = [int(side) for side in re.findall(r"\d+", settings.get("shape", ""))] or [1]
            shift = float(settings.get("low", settings.get("loc", 0)))
            scale = float(settings.get("high", 1)) - shift
            scale = scale if node["op"] == "_random_uniform" else float(settings.get("scale", 1))
            pattern = (np.arange(math.prod(shape)).reshape(shape) * 633 % 1024 + 0.5) / 1024
            node.update(op="null", name=f"draw {n}", attrs={})
            values[node["name"]] = pattern * scale + shift
    return values


def _arguments(symbol: sym.Symbol, values: Values, float_type: str) -> dict[str, nd.NDArray]:
    names = set(symbol.list_inputs())
    if names - values.keys():  # A loss's label, which the output does not depend on.
        shapes = inferred(symbol, {}, values) or {}
        labels = {name: np.zeros(shapes.get(name, 1)) for name in names if name not in values}
        values = {**labels, **values}
    return {
        name: nd.array(array, cpu(), float_type if array.dtype in _AS_FLOATS else array.dtype)
        for name, array in values.items()
        if name in names
    }


def _call(symbol: sym.Symbol, arguments: dict[str, nd.NDArray]) -> list[nd.NDArray]:
    results = nd.CachedOp(symbol)(*(arguments[name] for name in symbol.list_inputs()))
    return list(results) if isinstance(results, list) else [results]


def outputs(graph: str, values: Values, training: bool, float_type: str) -> list[Any]:
    """An output that depends on the order of equal values is None."""
    try:
        content = _rewritten(graph, float_type)
        nodes, heads = content["nodes"], list(content["heads"])
        values = {**values, **_fix_the_draws(nodes)}
        rankings = [n for n, node in enumerate(nodes) if node["op"] == "topk"]
        content["heads"] += [nodes[n]["inputs"][0] for n in rankings]
        symbol = to_symbol(content)
        with autograd.pause(train_mode=training):
            results = [
                each.asnumpy() for each in _call(symbol, _arguments(symbol, values, float_type))
            ]
    except MXNetError as error:
        _drain()
        raise ConversionError(
            f"MXNet itself cannot run the graph on this input: {last_line(error)}"
        ) from error
    ranked = dict(zip(rankings, results[len(heads) :], strict=True))
    unsure = heads_after_ties(nodes, heads, ranked)
    return [None if is_unsure else each for is_unsure, each in zip(unsure, results, strict=False)]


def gradients(
    graph: str, values: Values, weighting: Sequence[Any], float_type: str
) -> Values | None:
    """Differentiate the weighted sum of the training outputs. Return None if MXNet cannot."""
    content = _rewritten(graph, float_type)
    if lacks_a_backward(content["nodes"], float_type):
        return None
    values = {**values, **_fix_the_draws(content["nodes"])}
    content["heads"] = [
        head for head, w in zip(content["heads"], weighting, strict=True) if w is not None
    ]
    symbol = to_symbol(content)
    try:
        arguments = _arguments(symbol, values, float_type)
        leaves = {n: arguments[n] for n in symbol.list_arguments() if values[n].dtype.kind == "f"}
        for leaf in leaves.values():
            leaf.attach_grad()
        with autograd.record():
            results = _call(symbol, arguments)
        given = (w for w in weighting if w is not None)
        autograd.backward(
            results, [nd.array(w, cpu(), y.dtype) for w, y in zip(given, results, strict=True)]
        )
        return {name: leaf.grad.asnumpy() for name, leaf in leaves.items()}
    except MXNetError:
        _drain()
        return None


def _drain() -> None:
    """Other queued operators may have failed too, and would raise in some later call."""
    with suppress(MXNetError):
        nd.waitall()
