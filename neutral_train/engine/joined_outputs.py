"""Joins the outputs of many batches, as if they had been one."""

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from neutral_train.backend.loss_shapes import IGNORED_LABEL
from neutral_train.errors import DataError
from neutral_train.utils.checks import type_name
from neutral_train.utils.nested import children, leaves, rebuild

_CACHES = ("cache", "past_key_values", "cache_params", "mems", "past_buckets_states")
_FIX = "Call predict on one batch at a time."


class Outputs(NamedTuple):
    indices: Sequence[int]  # Of the batch's samples, in the data set.
    values: Any


def without_caches(output: Any) -> Any:
    """A language model's keys and values would outweigh all the rest."""
    if any(kind.__name__ == "Cache" for kind in type(output).__mro__):
        return None
    if (pairs := children(output)) is None:
        return output
    kept = [(key, None if key in _CACHES else without_caches(child)) for key, child in pairs]
    return _holding(output, kept)


def _holding(node: Any, pairs: list[tuple[Any, Any]]) -> Any:
    """A mapping loses what is None. A sequence keeps it, so that nothing moves."""
    if not isinstance(node, Mapping):
        return rebuild(node, pairs)
    kept = {key: value for key, value in pairs if value is not None}
    if len(kept) == len(node):
        return rebuild(node, pairs)
    return type(node)(**kept) if dataclasses.is_dataclass(node) else kept


def join(batches: Sequence[Outputs]) -> Any:
    indices = np.concatenate([batch.indices for batch in batches])
    ends = np.cumsum([len(batch.indices) for batch in batches])
    rows = np.split(indices.argsort().argsort(), ends[:-1])
    joined = _join([batch.values for batch in batches], rows, "output")
    if all(leaf is None for leaf in leaves(joined)):
        raise DataError(f"The model gives nothing for each sample, only for the batch. {_FIX}")
    return joined


def _join(nodes: list[Any], rows: list[NDArray[Any]], path: str) -> Any:
    """`rows` says where each batch's samples belong in the result."""
    if all(node is None or _is_scalar(node) for node in nodes):
        return None  # Such as the batch's loss.
    if all(isinstance(node, np.ndarray) for node in nodes):
        return _padded(nodes, rows, path)
    if _are_lists_of_samples(nodes, rows):
        items = [item for node in nodes for item in node]
        return [items[n] for n in np.concatenate(rows).argsort()]
    fields = [dict(children(node) or ()) for node in nodes]
    if children(nodes[0]) is None or any(each.keys() != fields[0].keys() for each in fields):
        raise DataError(
            f"Cannot join {path}, a {type_name(nodes[0])}: it must hold arrays, and the same ones "
            f"for every batch. {_FIX}"
        )
    pairs = [(k, _join([each[k] for each in fields], rows, f"{path}[{k!r}]")) for k in fields[0]]
    return _holding(nodes[0], pairs)


def _is_scalar(node: Any) -> bool:
    return isinstance(node, numbers.Number) or (isinstance(node, np.ndarray) and not node.ndim)


def _are_lists_of_samples(nodes: list[Any], rows: list[NDArray[Any]]) -> bool:
    """A detector gives an item for each image. A list of heads may be as long by chance."""
    pairs = list(zip(nodes, rows, strict=True))
    if not all(isinstance(node, list) and len(node) == len(own) for node, own in pairs):
        return False
    return len({len(node) for node in nodes}) > 1 or not all(
        np.shape(leaf)[:1] == (len(own),) for node, own in pairs for leaf in leaves(node)
    )


def _padded(arrays: list[NDArray[Any]], rows: list[NDArray[Any]], path: str) -> NDArray[Any]:
    for array, own in zip(arrays, rows, strict=True):
        if array.shape[:1] != (len(own),) or array.ndim != arrays[0].ndim:
            raise DataError(
                f"Cannot join {path}: it has the shape {array.shape} for {len(own)} samples, but "
                f"needs the samples on its first axis, and the same axes for every batch. {_FIX}"
            )
    shape = sum(map(len, rows)), *np.max([array.shape for array in arrays], axis=0)[1:]
    dtype = np.result_type(*{array.dtype for array in arrays})
    # As transformers' Trainer pads.
    joined = np.full(shape, IGNORED_LABEL if dtype.kind in "if" else 0, dtype)
    for array, own in zip(arrays, rows, strict=True):
        joined[(own, *map(slice, array.shape[1:]))] = array
    return joined
