"""Splits nested state into JSON and a flat dict of arrays, and joins them again. No pickle."""

import math
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray

from neutral_train.backend.contracts import Shard
from neutral_train.backend.registry import backend_of_array
from neutral_train.backend.values import to_numpy_briefly
from neutral_train.errors import CheckpointError
from neutral_train.utils.checks import type_name

FlatArrays = dict[str, Any]  # NumPy's arrays, or a `Shard` for each that is sharded.
# Turns an array back into a native one, given the tag that it was stored with.
ToNative = Callable[[NDArray[Any], dict[str, Any]], Any]


class Encoded(NamedTuple):
    """State that another process has split, to stand in a tree at the path that it was split at."""

    tree: Any
    arrays: FlatArrays


def split_at(path: str, state: Any) -> Encoded:
    encoder = _Encoder()
    return Encoded(encoder.encode(state, path), encoder.arrays)


def split(state: Mapping[str, Any]) -> tuple[Any, FlatArrays]:
    """An array's key is its path, such as "model/features.0.weight". A shared one has its first."""
    return split_at("", state)


def copied(state: Any, to_native: ToNative | None = None) -> Any:
    """Return a deep copy. Its arrays are NumPy's unless `to_native` is given."""
    tree, arrays = split_at("", state)
    return join(tree, {key: array.copy() for key, array in arrays.items()}, to_native)


class _Encoder:
    def __init__(self) -> None:
        self.arrays: FlatArrays = {}
        # Each array is held beside its tag, so that no other can take its identity.
        self._seen: dict[Hashable, tuple[Any, dict[str, Any]]] = {}

    def encode(self, node: Any, path: str) -> Any:
        if isinstance(node, Encoded):
            self.arrays.update(node.arrays)
            return node.tree
        if isinstance(node, np.generic) and not isinstance(node, np.str_):
            return {**self._store(np.asarray(node), path), "scalar": True}
        if node is None or isinstance(node, (bool, int, str)):
            return node
        if isinstance(node, float):
            return node if math.isfinite(node) else {"$float": repr(node)}
        if isinstance(node, np.ndarray):
            return self._store_once(node, id(node), path)
        if isinstance(node, Shard):  # A copy of one.
            return self._store_shard(node, node, path)
        if isinstance(node, Mapping):
            items = [(k, self.encode(v, f"{path}/{k}".lstrip("/"))) for k, v in node.items()]
            if all(isinstance(key, str) and not key.startswith("$") for key in node):
                return dict(items)
            return {"$items": [[self.encode(key, f"{path}/key"), value] for key, value in items]}
        if isinstance(node, (list, tuple, set, frozenset, deque)):
            values = [self.encode(item, f"{path}/{n}") for n, item in enumerate(node)]
            if isinstance(node, deque):
                return {"$deque": values, "maxlen": node.maxlen}
            if isinstance(node, list):
                return values
            return {"$tuple" if isinstance(node, tuple) else "$set": values}
        if isinstance(node, bytes):
            is_long = len(node) > 1024  # The JSON's size is limited.
            return {
                "$bytes": self._store(np.frombuffer(node, "u1"), path) if is_long else node.hex()
            }
        if isinstance(node, PurePath):
            return {"$path": str(node)}
        if (backend := backend_of_array(node)) is not None:
            native = backend.arrays
            on_host = native.device_of(node) == native.resolve_device("cpu")
            if (region := native.region_of(node)) is not None:
                shard = Shard(to_numpy_briefly(native.local(node)), region, node)
                tag = self._store_shard(node, shard, path)
            else:
                tag = self._store_once(node, native.identity(node), path)
            return {**tag, "native": backend.name, "on_host": on_host}
        raise _unsupported(path, type_name(node))

    def _store_once(self, array: Any, identity: Hashable, path: str) -> dict[str, Any]:
        if identity not in self._seen:
            self._seen[identity] = array, self._store(to_numpy_briefly(array), path)
        return self._seen[identity][1]

    def _store_shard(self, array: Any, shard: Shard, path: str) -> dict[str, Any]:
        if id(array) not in self._seen:
            if (tag := self._store(shard.values, path)).get("complex"):
                raise _unsupported(path, "complex and sharded")
            key = tag["$array"]
            self.arrays[key] = Shard(self.arrays[key], shard.region, shard.like)
            self._seen[id(array)] = array, tag | {"sharded": True}
        return self._seen[id(array)][1]

    def _store(self, array: NDArray[Any], path: str) -> dict[str, Any]:
        while path in self.arrays:  # Keys that hold "/" can collide.
            path += "+"
        tag: dict[str, Any] = {"$array": path}
        if array.dtype.kind == "c":
            array, tag["complex"] = np.stack([array.real, array.imag], axis=-1), True
        if array.dtype != bfloat16 and (array.dtype.kind not in "biuf" or array.dtype.itemsize > 8):
            raise _unsupported(path, f"an array of {array.dtype}")
        # safetensors writes the raw memory, whatever the strides.
        self.arrays[path] = np.asarray(array, array.dtype.newbyteorder("<"), order="C")
        return tag


def _unsupported(path: str, what: str) -> CheckpointError:
    return CheckpointError(
        f"Cannot save {path}, which is {what}. A checkpoint holds no pickle: state must be made "
        "of numbers, text, None, numeric arrays, lists, tuples, sets and dicts."
    )


_SIMPLE_TAGS: dict[str, Callable[[Any], Any]] = {
    "$float": float,
    "$bytes": lambda value: bytes.fromhex(value) if isinstance(value, str) else value.tobytes(),
    "$path": Path,
    "$tuple": tuple,
    "$set": set,
    "$items": dict,
}


def join(node: Any, arrays: Mapping[str, NDArray[Any]], to_native: ToNative | None = None) -> Any:
    """Undo `split`. Native arrays come back as NumPy arrays unless `to_native` is given."""
    if isinstance(node, list):
        return [join(item, arrays, to_native) for item in node]
    if not isinstance(node, dict):
        return node
    if "$array" in node:
        array = arrays[node["$array"]]
        if node.get("complex"):
            array = array.view(np.result_type(array.dtype, np.complex64))[..., 0]
        if "native" in node and to_native is not None:
            return to_native(array, node)
        return array[()] if node.get("scalar") else array
    values = {key: join(value, arrays, to_native) for key, value in node.items()}
    if "$deque" in values:
        return deque(values["$deque"], values["maxlen"])
    tag = next(iter(values), "")
    return _SIMPLE_TAGS[tag](values[tag]) if tag in _SIMPLE_TAGS else values
