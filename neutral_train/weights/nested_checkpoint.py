"""Finds a model's arrays in whatever a training program has saved around them."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from neutral_train.backend.contracts import Shard
from neutral_train.backend.registry import backend_of_array
from neutral_train.backend.values import to_numpy_briefly
from neutral_train.utils.nested import map_leaves
from neutral_train.weights.dtypes import UnreadableArray
from neutral_train.weights.pth_pickle import PickleStub
from neutral_train.weights.pth_tensors import LazyTensor

Weights = dict[str, NDArray[Any]]

# Where training programs keep the model inside a checkpoint, the likeliest first.
_MODEL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "net", "network", "module")
_PACKED = "_packed_params._packed_params."  # A quantized Linear's weight and bias, as a pair.


def find_weights(saved: Any, wanted: Collection[str] = ()) -> Weights:
    """Go down to the model in a nested checkpoint. What is still nested gets dotted names."""
    while entries := _entries(saved):
        names = {key: [n for n, _ in _arrays_in(each, f"{key}.")] for key, each in entries.items()}
        holders = [key for key in entries if names[key]]
        nested = [key for key in holders if not _is_array(entries[key])]
        known = [key for key in _MODEL_KEYS if key in nested]
        are_its_parts = sum(any(name in wanted for name in names[key]) for key in holders) > 1
        # Beside a dict of tensors, a NumPy array is a record of the run, such as its losses.
        candidates = [
            k for k in holders if not (isinstance(entries[k], LazyTensor) and entries[k].is_numpy)
        ]
        if are_its_parts or not (known or len(nested) == len(candidates) == 1):
            break
        saved = entries[(known or nested)[0]]
    return {name: _read(name, array) for name, array in _arrays_in(saved)}


def _is_array(value: object) -> bool:
    return isinstance(value, (LazyTensor, np.ndarray, Shard)) or backend_of_array(value) is not None


def _entries(node: Any) -> dict[str, Any]:
    node = node.items if isinstance(node, PickleStub) else node
    items = node.items() if isinstance(node, Mapping) else ()
    # An optimizer's state is keyed by number.
    return {key: value for key, value in items if isinstance(key, str)}


def _arrays_in(node: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if _is_array(node) or prefix.endswith("_extra_state."):
        yield prefix.removesuffix("."), node
    elif prefix.endswith(_PACKED) and isinstance(node, tuple):
        parts = dict(zip(("weight", "bias"), node, strict=False))
        yield from _arrays_in(parts, prefix.removesuffix(_PACKED))
    elif isinstance(node, PickleStub) and isinstance(node.state, dict) and "_modules" in node.state:
        transient = node.state.get("_non_persistent_buffers_set", ())
        for part in ("_parameters", "_buffers", "_modules"):
            kept = {k: v for k, v in _entries(node.state.get(part)).items() if k not in transient}
            yield from _arrays_in(kept, prefix)
    else:
        for key, child in _entries(node).items():
            yield from _arrays_in(child, f"{prefix}{key}.")


def _read(name: str, array: Any) -> Any:
    if isinstance(array, Shard):
        return array
    if not _is_array(array):  # A module's extra state travels as one element.
        holder = np.empty((), object)
        holder[()] = map_leaves(lambda leaf: _read(name, leaf) if _is_array(leaf) else leaf, array)
        return holder
    if isinstance(array, LazyTensor):
        try:
            return array.read()
        except UnreadableArray as error:
            raise UnreadableArray(f"{name} {error}") from None
    try:
        return to_numpy_briefly(array)
    except (TypeError, RuntimeError) as error:  # It is quantized, say, or on the meta device.
        message = f"{name} has no plain values ({error}). Give it as float32."
        raise UnreadableArray(message) from error
