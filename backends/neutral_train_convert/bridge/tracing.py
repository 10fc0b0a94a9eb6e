"""Traces a call of a block or a function, whose arguments and result may be nested."""

import json
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import mxnet as mx
import torch
from mxnet import autograd, gluon

from neutral_train.utils.nested import children, leaves, map_leaves
from neutral_train_convert.mxnet_graphs.numpy_tracing import taking_symbols
from neutral_train_mxnet.blocks import Block
from neutral_train_mxnet.graphs import Json
from neutral_train_mxnet.numpy_mode import in_users_mode

_ARRAYS = (torch.Tensor, mx.nd.NDArray, mx.sym.Symbol)


class _Slot:
    """The place of an array."""


def arrays_in(tree: Any) -> list[Any]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, _ARRAYS)]


def outline(tree: Any) -> Any:
    return map_leaves(lambda leaf: _Slot if isinstance(leaf, _ARRAYS) else leaf, tree)


def filled(tree: Any, arrays: Iterable[Any]) -> Any:
    """The reverse of `outline`."""
    remaining = iter(arrays)
    return map_leaves(lambda leaf: next(remaining) if leaf is _Slot else leaf, tree)


def form_of(tree: Any) -> Hashable:
    """What a trace depends on: the nesting, each array's rank and type, and any other value."""
    if isinstance(tree, torch.Tensor):
        return tree.ndim, tree.dtype
    pairs = children(tree)
    return repr(tree) if pairs is None else tuple((key, form_of(child)) for key, child in pairs)


class FlatCall(gluon.Block):  # type: ignore[misc]
    """Takes and returns a flat list of arrays, as the converter needs.

    Attributes:
        results: The outline of the function's result, by whether it was in training.
    """

    def __init__(self, function: Callable[..., Any], blocks: Sequence[Block], args: Any) -> None:
        super().__init__(prefix="")
        self._call = function, outline(args)  # In a tuple, or Gluon would register a block.
        kinds = (str(x.dtype).removeprefix("torch.") for x in arrays_in(args))
        self._integer_types = ["float" not in kind and kind for kind in kinds]
        self.results: dict[bool, Any] = {}
        for block in blocks:
            self.register_child(block)

    def forward(self, *arrays: Any) -> list[Any]:
        function, args = self._call
        # The converter takes an input for a float, and MXNet divides integers in another way.
        pairs = zip(arrays, self._integer_types, strict=False)
        typed = [x.astype(kind) if kind else x for x, kind in pairs]
        is_flat = all(each is _Slot for each in args)  # Then evaluation may take fewer.
        if len(arrays) > len(typed) or (len(typed) < len(self._integer_types) and not is_flat):
            raise TypeError(f"it takes {len(self._integer_types)} arrays")
        result = map_leaves(_ungrouped, function(*(typed if is_flat else filled(args, typed))))
        self.results[bool(autograd.is_training())] = outline(result)
        return arrays_in(result)

    def evaluation_graph(self) -> str | None:
        """Return the `essence` of evaluation's trace, if it has one."""
        inputs = [in_users_mode(mx.sym.var(f"data{n}")) for n in range(len(self._integer_types))]
        try:
            with autograd.pause(), taking_symbols():
                return essence(mx.sym.Group(self(*inputs)).tojson())
        except Exception:  # The user's code may raise anything.
            return None


def essence(text: str) -> str:
    """A graph without its operators' names and its edges' versions, which each trace changes."""

    def of(graph: Json) -> Any:
        nodes = [
            node["name"]
            if node["op"] == "null"
            else (
                (node["op"], node.get("attrs"), [edge[:2] for edge in node["inputs"]]),
                list(map(of, node.get("subgraphs", ()))),
            )
            for node in graph["nodes"]
        ]
        return nodes, [edge[:2] for edge in graph["heads"]]

    return repr(of(json.loads(text)))


def _ungrouped(leaf: Any) -> Any:
    """On arrays, an operator with several outputs gives a list."""
    is_group = isinstance(leaf, mx.sym.Symbol) and len(leaf.list_outputs()) > 1
    return list(leaf) if is_group else leaf
