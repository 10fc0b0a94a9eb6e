"""Finds input shapes that a graph accepts, since an export does not state them."""

import itertools
import json
import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any

from mxnet import MXNetError, sym

from neutral_train.errors import ConversionError
from neutral_train.utils.text import last_line
from neutral_train_convert.export import Export, Shape, Values
from neutral_train_mxnet.graphs import to_json, to_symbol
from neutral_train_mxnet.numpy_mode import mode

_BATCH = 2  # BatchNorm needs two.
_SIDES = (64, 32, 28, 96, 112, 128, 224, 227, 256, 299, 331, 416, 480, 512)
_LABELS = ((_BATCH,), (_BATCH, 2), (_BATCH, 3, 5))  # Classes, tokens, and boxes with a class.
_FIRST_LAYERS = ("Convolution", "Deconvolution", "FullyConnected", "Embedding", "RNN")


def semantics_of(graph: Mapping[str, Any]) -> Any:
    """Return the scope that a graph runs in. In NumPy mode a length may be 0, and a rank too."""
    is_marked = graph.get("attrs", {}).get("is_np_shape", [0, 0])[1]
    is_numpys = bool(is_marked) or any(n["op"].startswith("_np") for n in graph["nodes"])
    return mode(shapes=is_numpys, arrays=False)


def inferred(
    symbol: sym.Symbol, given: Mapping[str, Shape], weights: Values
) -> dict[str, Shape] | None:
    """Return the shape of each of the graph's variables, or None if `given` does not fit."""
    known = {**{name: array.shape for name, array in weights.items()}, **given}
    # MXNet lets a Reshape change the number of values, and then reads beyond them.
    graph = to_json(symbol)
    reshapes = [(n, node) for n, node in enumerate(graph["nodes"]) if node["op"] == "Reshape"]
    ends = [edge for n, node in reshapes for edge in (node["inputs"][0], [n, 0, 0])]
    try:
        with warnings.catch_warnings(), redirect_stdout(None):
            warnings.simplefilter("ignore")
            symbol = to_symbol(graph | {"heads": graph["heads"] + ends}) if ends else symbol
            arguments, outputs, states = symbol.infer_shape(
                **{name: known[name] for name in symbol.list_inputs() if name in known}
            )
    except (MXNetError, ValueError, TypeError):  # The last for a variable named "self".
        return None
    if arguments is None or not all(all(shape) for shape in outputs):
        return None
    sizes = [math.prod(shape) for shape in outputs[len(graph["heads"]) :]]
    if sizes[::2] != sizes[1::2]:
        return None
    names = [*symbol.list_arguments(), *symbol.list_auxiliary_states()]
    found = dict(zip(names, [*arguments, *states], strict=True))
    # Some operators, such as BatchNorm, overwrite their weights' shapes without a check.
    fits = all(math.prod(found[name]) == math.prod(known[name]) for name in found.keys() & known)
    return found if fits else None


class Fitting:
    """Tries input shapes on all the graphs of an export."""

    def __init__(self, export: Export) -> None:
        self._weights, self._graphs = export.weights, []
        for text in export.graphs.values():
            with semantics_of(content := json.loads(text)):
                self._graphs.append((content, sym.load_json(text)))
        with semantics_of(content):
            graphs = (json.loads(symbol.tojson()) for _, symbol in self._graphs)
            self.nodes: list[list[Any]] = [graph["nodes"] for graph in graphs]

    def completed(self, given: Mapping[str, Shape], inputs: Sequence[str]) -> list[Shape] | None:
        """Return a shape for each input, if `given` fits and decides the others."""
        known = dict(given)
        for content, symbol in self._graphs:
            with semantics_of(content):
                if (shapes := inferred(symbol, known, self._weights)) is None:
                    return None
            known |= {name: shapes[name] for name in inputs if name in shapes}
        return [known[name] for name in inputs] if known.keys() >= set(inputs) else None


def guess_shapes(export: Export, inputs: Sequence[str]) -> list[Shape] | None:
    """Return small input shapes that the graphs accept, if any can be found."""
    try:
        fitting = Fitting(export)
    except MXNetError as error:
        raise ConversionError(f"MXNet cannot read {export.origin}: {last_line(error)}") from error
    nodes = fitting.nodes[-1]
    sides = list(_SIDES)
    if any(node["op"] == "topk" for node in nodes):  # It needs enough values to choose from.
        sides.insert(0, 128)
    # Where the input decides a dense layer's size, a model for ImageNet must get ImageNet's.
    deferred = (node["inputs"][1][0] for node in nodes if node["op"] == "FullyConnected")
    if any(nodes[n]["op"] == "null" and nodes[n]["name"] not in export.weights for n in deferred):
        sides = [224, 299, *sides]
    candidates = [
        _stated(nodes, name) + _candidates(nodes, name, export.weights, sides) for name in inputs
    ]
    has_layer = [_first_layer(nodes, name) is not None for name in inputs]
    for n in range(max(map(len, candidates), default=0)):
        alike = [own[min(n, len(own) - 1)] for own in candidates]
        # The first inputs may decide the others. Else those may be states and labels.
        attempts = [alike[:count] for count in range(1, len(inputs) + 1)]
        for label in _LABELS:
            others = (
                own[0] if has else label for own, has in zip(candidates, has_layer, strict=True)
            )
            attempts.append([alike[0], *list(others)[1:]])
        for shapes in dict.fromkeys(map(tuple, attempts)):
            if found := fitting.completed(dict(zip(inputs, shapes, strict=False)), inputs):
                return found
    if inputs and any(node["op"] == "FullyConnected" for node in nodes):
        usual = candidates[0][0]
        kinds = {shape[1:2]: shape for shape in candidates[0] if len(shape) == len(usual)}
        for shape in itertools.chain(*map(_every_size, kinds.values())):
            if found := fitting.completed({inputs[0]: shape}, inputs):
                return found
    return None


def _stated(nodes: list[Any], name: str) -> list[Shape]:
    """A variable may carry its shape, with 0 or -1 for what is left open."""
    texts = (n.get("attrs", {}).get("__shape__") for n in nodes if n["name"] == name)
    lengths = [int(n) for n in re.findall(r"-?\d+", next(filter(None, texts), ""))]
    shapes = (
        tuple(n if n > 0 else side if axis else _BATCH for axis, n in enumerate(lengths))
        for side in (_SIDES if len(lengths) > 3 else (5,))
    )
    # A batch of images is stated as it was trained, and the check needs only two.
    smaller = [(_BATCH, *lengths[1:])] * (len(lengths) > 3 and min(lengths) > 0)
    return list(dict.fromkeys([*smaller, *shapes])) if lengths else []


def _every_size(usual: Shape) -> Iterator[Shape]:
    """A dense layer after convolutions fixes the size to a narrow range. Round ones come first."""
    sides = sorted(range(4, 400), key=lambda n: (-min(n & -n, 16), n)) if len(usual) > 2 else []
    yield from ((*usual[:2], *[n] * (len(usual) - 2)) for n in sides)
    if len(usual) == 4:
        pairs = itertools.product(range(16, 321, 16), repeat=2)
        yield from ((*usual[:2], *pair) for pair in sorted(pairs, key=lambda p: abs(p[0] - p[1])))


def other_shapes(export: Export, given: Mapping[str, Shape]) -> Iterator[list[Shape]]:
    """Yield shapes that the graphs accept too: another batch and size, or else one of the two."""
    fitting, first = Fitting(export), next(iter(given.values()), ())
    batches = [{0: 3 if first[0] == 2 else 2}] if first else []
    sizes = [{1: first[1] + 1}] if len(first) in (2, 3) else []
    if len(first) > 3:  # Odd and unequal sides show how a rule rounds, and which axis is which.
        moves = [(-7, -10), (3, 6), (0, -32), (0, 32), (0, 64)]
        if (half := min(first[-2:]) // 64 * 32) > 32:  # Quicker, and still not tiny.
            moves = [(-7 - half, -10 - half), (-half, 32 - half), *moves]
        sizes = [{len(first) - 2: first[-2] + h, len(first) - 1: first[-1] + w} for h, w in moves]
    for change in [*(b | s for b in batches for s in sizes), *batches, *sizes]:
        moved = {
            name: tuple(
                change[axis] if axis in change and n == first[axis] else n
                for axis, n in enumerate(shape)
            )
            for name, shape in given.items()
        }
        if min(change.values()) > 0:
            for known in (moved, dict([next(iter(moved.items()))]))[: len(given)]:
                if found := fitting.completed(known, list(given)):
                    yield found
                    break


def _candidates(nodes: list[Any], name: str, weights: Values, sides: Sequence[int]) -> list[Shape]:
    images: list[Shape] = [(_BATCH, channels, n, n) for channels in (3, 1) for n in sides]
    clips: list[Shape] = [(_BATCH, 3, frames, n, n) for n in sides for frames in (8, 16, 32, 64)]
    layer = _first_layer(nodes, name)
    if layer is None:
        return [(_BATCH, 3, 8, 8), *images]
    # An unrolled cell fixes the number of steps, by splitting them apart.
    splits = (n["attrs"]["num_outputs"] for n in nodes if n["op"] == "SliceChannel")
    counts = [int(count.removesuffix("L")) for count in dict.fromkeys(splits)]
    steps = [(_BATCH, count) for count in counts]
    steps += [shape[::-1] for shape in steps]
    if layer["op"] == "Embedding":
        return [(_BATCH, 5), (_BATCH,), *steps]
    weight = nodes[layer["inputs"][1][0]]
    while weight["inputs"]:  # An RNN's weights are joined, with the input's first.
        weight = nodes[weight["inputs"][0][0]]
    shape = weights[weight["name"]].shape if weight["name"] in weights else ()
    if len(shape) < 2:
        return [*images, *clips]
    if len(shape) == 2:
        unrolled = [(*each, shape[1]) for each in steps]
        is_sequence = layer["op"] == "RNN" or layer["attrs"].get("flatten") == "False"
        return [(_BATCH, 5, shape[1])] * is_sequence + [(_BATCH, shape[1]), *unrolled, *images]
    groups = int(layer["attrs"].get("num_group", 1))
    channels = shape[0] if layer["op"] == "Deconvolution" else shape[1] * groups
    if len(shape) == 5:
        return [(_BATCH, channels, *clip[2:]) for clip in clips]
    # Several images may come stacked by their channels, to be split apart.
    stacks = [channels * count for count in (1, *counts)]
    return [*((_BATCH, c, *[n] * (len(shape) - 2)) for c in stacks for n in sides), *images, *clips]


def _first_layer(nodes: list[Any], name: str) -> Any:
    reached = {n for n, node in enumerate(nodes) if node["op"] == "null" and node["name"] == name}
    for n, node in enumerate(nodes):
        if any(edge[0] in reached for edge in node["inputs"]):
            if node["op"] in _FIRST_LAYERS:
                return node
            reached.add(n)
    return None
