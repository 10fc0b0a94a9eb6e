"""Reads values of any framework."""

import numbers
from typing import Any

import numpy as np
from numpy.typing import NDArray

from neutral_train.backend.registry import backend_of_array
from neutral_train.errors import UsageError


def to_numpy(value: object) -> NDArray[Any]:
    backend = backend_of_array(value)
    return np.asarray(value) if backend is None else backend.arrays.to_numpy(value)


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
