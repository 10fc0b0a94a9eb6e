"""Reads values of any framework."""

import numbers
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray

from neutral_train.backend.registry import backend_of_array
from neutral_train.errors import UsageError
from neutral_train.utils.nested import map_leaves


def to_numpy(value: object) -> NDArray[Any]:
    backend = backend_of_array(value)
    return np.asarray(value) if backend is None else backend.arrays.to_numpy(value)


def to_numpy_briefly(value: object) -> NDArray[Any]:
    """Avoid a copy, and keep bfloat16. The result is valid until `value` is next used."""
    backend = backend_of_array(value)
    return np.asarray(value) if backend is None else backend.arrays.to_numpy_briefly(value)


def on_host(tree: Any) -> Any:
    """Turn the frameworks' arrays in `tree` into NumPy's, to send them to another rank."""
    return map_leaves(lambda leaf: to_numpy(leaf) if backend_of_array(leaf) else leaf, tree)


def widen_bfloat16(tree: Any) -> Any:
    """Turn the bfloat16 NumPy arrays in `tree` into float32, which is exact."""

    def widened(leaf: Any) -> Any:
        is_narrow = isinstance(leaf, np.ndarray) and leaf.dtype == bfloat16
        return leaf.astype(np.float32) if is_narrow else leaf

    return map_leaves(widened, tree)


def to_float(name: str, value: object) -> float:
    if isinstance(value, (float, numbers.Real)):
        return float(value)
    array = None if isinstance(value, (list, tuple, dict)) else to_numpy(value)
    if array is None or array.dtype.kind not in "biuf":
        raise UsageError(f"The metric {name!r} must be a number, not {value!r:.60}.")
    if array.size != 1:
        raise UsageError(
            f"The metric {name!r} must be one number, but has shape {array.shape}. Log its mean."
        )
    return float(array.item())
