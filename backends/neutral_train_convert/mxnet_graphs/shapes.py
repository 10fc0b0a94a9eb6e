"""Finds input shapes that a graph accepts, since an export does not state them."""

import json
import warnings
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any

from mxnet import MXNetError, sym

from neutral_train_convert.export import Export, Shape, Values

_BATCH = 2  # BatchNorm needs two.
_SIDES = (64, 32, 28, 96, 112, 128, 224, 227, 256, 299, 331, 416, 480, 512)
_FIRST_LAYERS = ("Convolution", "Deconvolution", "FullyConnected", "Embedding", "RNN")


def inferred(
    symbol: sym.Symbol, given: Mapping[str, Shape], weights: Values
) -> dict[str, Shape] | None:
    """Return the shape of each of the graph's variables, or None if `given` does not fit."""
    known = {**{name: array.shape for name, array in weights.items()}, **given}
    try:
        with warnings.catch_warnings(), redirect_stdout(None):
            warnings.simplefilter("ignore")
            arguments, outputs, states = symbol.infer_shape(
                **{name: known[name] for name in symbol.list_inputs() if name in known}
            )
    except MXNetError:
        return None
    if arguments is None or not all(all(shape) for shape in outputs):
        return None
    names = [*symbol.list_arguments(), *symbol.list_auxiliary_states()]
    return dict(zip(names, [*arguments, *states], strict=True))


def guess_shapes(export: Export, inputs: Sequence[str]) -> list[Shape] | None:
    """Return small input shapes that the graphs accept, if there are any among the usual."""
    try:
        symbols = [sym.load_json(graph) for graph in export.graphs.values()]
    except MXNetError:
        return None
    nodes = json.loads(symbols[-1].tojson())["nodes"]
    sides = list(_SIDES)
    if any(node["op"] == "topk" for node in nodes):  # It needs enough values to choose from.
        sides.insert(0, 128)
    # Where the input decides a dense layer's size, a model for ImageNet must get ImageNet's.
    deferred = (node["inputs"][1][0] for node in nodes if node["op"] == "FullyConnected")
    if any(nodes[n]["op"] == "null" and nodes[n]["name"] not in export.weights for n in deferred):
        sides = [224, 299, *sides]
    candidates = [_candidates(nodes, name, export.weights, sides) for name in inputs]
    for n in range(max(map(len, candidates), default=0)):
        shapes = [own[min(n, len(own) - 1)] for own in candidates]
        given = dict(zip(inputs, shapes, strict=True))
        if all(inferred(symbol, given, export.weights) for symbol in symbols):
            return shapes
    return None


def _candidates(nodes: list[Any], name: str, weights: Values, sides: Sequence[int]) -> list[Shape]:
    images: list[Shape] = [(_BATCH, channels, n, n) for channels in (3, 1) for n in sides]
    clips: list[Shape] = [(_BATCH, 3, frames, n, n) for n in sides for frames in (8, 16, 32, 64)]
    layer = _first_layer(nodes, name)
    if layer is None:
        return [(_BATCH, 3, 8, 8), *images]
    if layer["op"] == "Embedding":
        return [(_BATCH, 5), (_BATCH,)]
    weight = nodes[layer["inputs"][1][0]]
    while weight["inputs"]:  # An RNN's weights are joined, with the input's first.
        weight = nodes[weight["inputs"][0][0]]
    shape = weights[weight["name"]].shape if weight["name"] in weights else ()
    if len(shape) < 2:
        return [*images, *clips]
    if len(shape) == 2:
        is_sequence = layer["op"] == "RNN" or layer["attrs"].get("flatten") == "False"
        return [(_BATCH, 5, shape[1])] * is_sequence + [(_BATCH, shape[1]), *images]
    groups = int(layer["attrs"].get("num_group", 1))
    channels = shape[0] if layer["op"] == "Deconvolution" else shape[1] * groups
    if len(shape) == 5:
        return [(_BATCH, channels, *clip[2:]) for clip in clips]
    return [*((_BATCH, channels, *[n] * (len(shape) - 2)) for n in sides), *images, *clips]


def _first_layer(nodes: list[Any], name: str) -> Any:
    reached = {n for n, node in enumerate(nodes) if node["op"] == "null" and node["name"] == name}
    for n, node in enumerate(nodes):
        if any(edge[0] in reached for edge in node["inputs"]):
            if node["op"] in _FIRST_LAYERS:
                return node
            reached.add(n)
    return None
