"""Makes example inputs that are valid: ids, lengths and boxes are not just any numbers."""

import json
import math
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from mxnet import MXNetError, sym
from mxnet.ndarray.ndarray import _DTYPE_MX_TO_NP
from numpy.typing import NDArray

from neutral_train.errors import ConversionError
from neutral_train.utils.text import shapes_text
from neutral_train_convert.export import ExampleInput, Export, Shape
from neutral_train_convert.mxnet_graphs.shapes import semantics_of
from neutral_train_mxnet.graphs import Json, to_json, to_symbol

_MOVES_VALUES = re.compile(
    "slice|split|reshape|flatten|transpose|swapax|squeeze|expand_dims|concat|stack|tile|repeat|cast"
    "|copy|identity|blockgrad|reverse|flip|broadcast_(to|axis|like)|^sequence|^take$",
    re.IGNORECASE,
)
# What an operator takes at a position.
_ROLES = {
    "id": {
        "Embedding": 0, "SparseEmbedding": 0, "one_hot": 0, "take": 1, "batch_take": 1, "pick": 1,
        "gather_nd": 1, "softmax_cross_entropy": 1, "SoftmaxOutput": 1,
    },
    "token": {"CTCLoss": 1},
    "length": {
        "SequenceMask": 1, "SequenceLast": 1, "SequenceReverse": 1, "softmax": 1, "CTCLoss": 2,
    },
    "boxes": {
        "ROIPooling": 1, "ROIAlign": 1, "PSROIPooling": 1, "MultiBoxTarget": 1, "box_iou": 1,
        "box_encode": 3,
    },
    "image size": {"Proposal": 2, "MultiProposal": 2},
}  # fmt: skip
# Where the graph does not show a role, as for lengths that are compared with a range.
_NAMES = {"length": r"len(gth)?s?$", "boxes": r"box(es)?$", "id": r"(label|_id)s?$"}


def examples(export: Export, given: Mapping[str, ExampleInput]) -> dict[str, NDArray[Any]]:
    """Turn each shape into random values. Each array gets the type that MXNet takes."""
    for each in given.values():
        if not isinstance(each, np.ndarray):
            if not 0 < math.prod(each) < 2**28:
                shape = shapes_text([each])
                raise ConversionError(f"Give a small input with no length of 0, not {shape}.")
        elif each.dtype.kind not in "biuf" or not each.ndim or not each.size:
            raise ConversionError(f"An input must be an array of numbers, not {each!r:.40}.")
    shapes = {n: x.shape if isinstance(x, np.ndarray) else tuple(x) for n, x in given.items()}
    maker = _Maker(export, shapes)
    return {
        name: np.array(
            each if isinstance(each, np.ndarray) else maker.values(name), maker.type(name)
        )
        for name, each in given.items()
    }


class _Maker:
    def __init__(self, export: Export, shapes: Mapping[str, Shape]) -> None:
        self._shapes, self._random = shapes, np.random.RandomState(0)
        self._known = {name: array.shape for name, array in export.weights.items()} | dict(shapes)
        is_wide = any(array.dtype == np.float64 for array in export.weights.values())
        self._float_type = np.float64 if is_wide else np.float32
        self._graphs: list[Json] = []
        for text in export.graphs.values():
            with suppress(MXNetError), semantics_of(json.loads(text)):  # Running it tells why.
                self._graphs.append(to_json(sym.load_json(text)))

    def type(self, name: str) -> Any:
        """Gluon's users pass even ids as floats, unless the graph says otherwise."""
        for node in (node for graph in self._graphs for node in graph["nodes"]):
            if (node["op"], node["name"]) == ("null", name):
                stated = _DTYPE_MX_TO_NP.get(int(node.get("attrs", {}).get("__dtype__", 0)))
                if np.dtype(stated).kind in "biu":
                    return stated
        return self._float_type

    def values(self, name: str) -> NDArray[Any]:
        shape, uses = self._shapes[name], list(self._uses(name))
        named = (role for role, pattern in _NAMES.items() if re.search(pattern, name))
        role = (
            uses[0][0] if uses else next(named, "" if self.type(name) is self._float_type else "id")
        )
        first = next(iter(self._shapes.values()))
        counts = [self._count(*use) for use in uses if use[0] == role]
        count = min(filter(None, counts), default=min(first[:2]) if role == "length" else 2)
        if role == "id":
            return self._random.randint(0, count, shape)
        if role == "token":  # The first class or the last is CTC's blank.
            return self._random.randint(1, max(count - 1, 2), shape)
        if role == "length":
            return self._random.randint((count + 1) // 2, count + 1, shape)
        if role == "image size":
            return np.resize([*first[-2:], 1], shape)
        if role == "boxes" and shape[-1] >= 4:
            is_relative = any("MultiBox" in node["op"] for _, node, _ in uses) or len(first) < 4
            starts, sides = self._random.uniform(0.05, 0.45, (2, *shape[:-1], 2))
            corners = np.concatenate([starts, starts + sides + 0.1], -1)
            boxes = np.zeros(shape)  # Before the corners comes a class, or an image's number.
            start = int(shape[-1] > 4)
            boxes[..., start : start + 4] = corners * (1 if is_relative else min(first[-2:]))
            return boxes
        return self._random.standard_normal(shape)

    def _uses(self, name: str) -> Iterator[tuple[str, Json, Json]]:
        """Follow the input through operators that only move its values about."""
        for graph in self._graphs:
            reached = set()
            for n, node in enumerate(graph["nodes"]):
                operator = re.sub("^_(contrib|np[ix]?)_", "", node["op"])
                places = {k for k, edge in enumerate(node["inputs"]) if edge[0] in reached}
                for role, positions in _ROLES.items():
                    if positions.get(operator) in places:
                        yield role, node, graph
                last = len(node["inputs"]) - 1
                if (
                    last in places
                    and "True"
                    in map(node.get("attrs", {}).get, ("use_sequence_length", "use_label_lengths"))
                    and last
                ):
                    yield "length", node, graph
                is_moved = _MOVES_VALUES.search(operator) and (
                    0 in places or (places and "cat" in operator.lower())
                )
                if is_moved or (operator, node["name"]) == ("null", name):
                    reached.add(n)

    def _count(self, role: str, node: Json, graph: Json) -> int | None:
        """How many classes, rows or steps the operator has."""
        attributes, operator = node.get("attrs", {}), node["op"]
        if stated := attributes.get("input_dim", attributes.get("depth")):
            return int(stated.removesuffix("L"))
        is_of_labels = role == "length" and attributes.get("use_label_lengths") == "True"
        source = node["inputs"][int(is_of_labels)]
        axis = -1 if role == "token" or re.search("pick|take$|oftmax", operator) else 0
        axis = (
            0 if operator == "take" else 1 if is_of_labels or operator == "SoftmaxOutput" else axis
        )
        with (
            suppress(MXNetError, ValueError, IndexError, TypeError),
            semantics_of(graph),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            symbol = to_symbol(graph | {"heads": [source]})
            known = {n: self._known[n] for n in symbol.list_inputs() if n in self._known}
            [shape] = symbol.infer_shape_partial(**known)[1]
            return int(
                min(shape) if "gather" in operator else shape[int(attributes.get("axis", axis))]
            )
        return None
