"""A checksum of numbers that forgives rounding.

Data that is normalised on another processor, or held in float32 rather than float64, differs in its
last bits. So this is a sum with fixed random weights, and a margin that one changed value exceeds.
"""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

_BLOCK = 2**16


@functools.cache
def _weights() -> NDArray[np.float64]:
    # RandomState, because NumPy promises to keep its stream across versions.
    generator = np.random.RandomState(0)
    return np.asarray(generator.uniform(0.5, 1.5, _BLOCK) * generator.choice([-1, 1], _BLOCK))


def checksum(arrays: Iterable[NDArray[Any]]) -> dict[str, float]:
    """The same values in the same order give the same sum, however they are cut into arrays."""
    total = squares = 0.0
    position, precision = 0, 1e-13
    for array in arrays:
        precision = 1e-6 if array.dtype.kind == "f" else precision
        flat, start = array.reshape(-1), 0
        while start < flat.size:
            block, offset = divmod(position, _BLOCK)
            part = flat[start : start + _BLOCK - offset].astype(np.float64)
            if not (square := float(np.einsum("i,i", part, part))) < 1e60:
                part = np.nan_to_num(part, nan=0.5, posinf=2, neginf=-2).clip(-1e30, 1e30)
                square = float(np.einsum("i,i", part, part))
            weights = _weights()[offset : offset + part.size]
            total += float(np.einsum("i,i", part, weights) * _weights()[block % _BLOCK])
            squares += square
            start, position = start + part.size, position + part.size
    return {"checksum": total, "margin": precision * math.sqrt(squares)}


def is_checksum(value: object) -> bool:
    return isinstance(value, Mapping) and value.keys() == {"checksum", "margin"}


def agree(first: Mapping[str, float], second: Mapping[str, float]) -> bool:
    return abs(first["checksum"] - second["checksum"]) <= max(first["margin"], second["margin"])
