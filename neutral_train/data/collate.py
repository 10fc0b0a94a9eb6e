"""Joins samples into a batch."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from neutral_train.backend.registry import backend_of_array
from neutral_train.backend.values import to_numpy
from neutral_train.errors import DataError
from neutral_train.utils.nested import children, rebuild

_FIX = "Make the samples alike, or pass collate= to the Loader."


def stack_samples(samples: Sequence[Any], path: str = "sample") -> Any:
    """Stack arrays and numbers, keep the containers, and gather anything else in a list."""
    first = samples[0]
    if isinstance(first, (np.ndarray, np.bool_, numbers.Number)) or backend_of_array(first):
        return _stack_arrays(samples, path)
    pairs = children(first)
    if pairs is None:
        return list(samples)
    fields = [dict(children(sample) or ()) for sample in samples]
    for other in fields:
        if other.keys() != fields[0].keys():
            raise DataError(
                f"Cannot batch {path}: one has the entries {list(fields[0])} and another "
                f"{list(other)}. {_FIX}"
            )
    stacked = [
        (key, stack_samples([each[key] for each in fields], f"{path}[{key!r}]")) for key, _ in pairs
    ]
    return rebuild(first, stacked)


def _stack_arrays(samples: Sequence[Any], path: str) -> Any:
    arrays = [sample if isinstance(sample, np.ndarray) else to_numpy(sample) for sample in samples]
    shapes = {array.shape for array in arrays}
    if len(shapes) > 1:
        raise DataError(f"Cannot batch {path}: it has the shapes {sorted(shapes)[:3]}. {_FIX}")
    return np.stack(arrays)
