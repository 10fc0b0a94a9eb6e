"""Frozen weights that a checkpoint leaves out, and knows only by their fingerprints."""

import zlib
from collections.abc import Mapping
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from neutral_train.backend.contracts import Model
from neutral_train.backend.values import to_numpy_briefly
from neutral_train.utils.checks import listing


class Fingerprint(TypedDict):
    shape: list[int]
    dtype: str
    crc32: str


Fingerprints = dict[str, Fingerprint]


def fingerprint(array: Any, dtype: str | None = None) -> Fingerprint:
    values = np.asarray(to_numpy_briefly(array), dtype, order="C")
    crc = zlib.crc32(values.reshape(-1).view(np.uint8).data)
    return {"shape": list(values.shape), "dtype": values.dtype.name, "crc32": f"{crc:08x}"}


def fingerprints(arrays: Mapping[str, Any]) -> Fingerprints:
    """A tied weight is read once."""
    distinct = {id(array): array for array in arrays.values()}
    by_id = {identity: fingerprint(array) for identity, array in distinct.items()}
    return {name: by_id[id(array)] for name, array in arrays.items()}


def stand_ins(left_out: Fingerprints) -> dict[str, NDArray[Any]]:
    """Arrays that take no memory, for pairing names and shapes. They are never loaded."""
    return {name: np.broadcast_to(np.float32(1), each["shape"]) for name, each in left_out.items()}


def base_problem(model: Model, left_out: Fingerprints) -> str | None:
    """Say where the model lacks these weights. They are compared in the type that the run had."""
    state = model.state()
    others = [
        name
        for name, saved in left_out.items()
        if name not in state or fingerprint(state[name], saved["dtype"])["crc32"] != saved["crc32"]
    ]
    if not others:
        return None
    return (
        "it was saved without its frozen weights (checkpoint_frozen=False), and the model has "
        f"other values for {listing(others)}. First give the model the base weights that the run "
        "started from: the same pretrained file, or the same seed before it is built"
    )
