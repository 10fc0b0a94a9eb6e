"""Freezing, listing and setting parameters."""

from typing import Any

import numpy as np

from neutral_train.backend.registry import backend_of, wrap_model
from neutral_train.backend.values import to_numpy
from neutral_train.errors import UsageError
from neutral_train.utils.checks import type_name


def freeze_module(module: Any) -> None:
    """Stop `module`'s gradients and its normalisation statistics, whatever the mode."""
    wrap_model(module).set_frozen(True)


def unfreeze_module(module: Any) -> None:
    """Make all of `module` trainable, normalisation statistics included."""
    wrap_model(module).set_frozen(False)


def get_trainable_parameters(module: Any, with_name: bool = False) -> list[Any]:
    """Return the native parameters that get gradients, or with `with_name` (name, parameter)."""
    named = wrap_model(module).parameters().items()
    return [(name, p.native) if with_name else p.native for name, p in named if p.is_trainable]


def set_value(t: Any, v: Any) -> None:
    """Copy the NumPy array `v` into the array or parameter `t`. A single number fills it."""
    backend = backend_of(t)
    if backend is None or not backend.arrays.is_array(target := backend.arrays.array_of(t)):
        raise UsageError(f"set_value needs a framework's array or parameter, not {type_name(t)}.")
    values, shape = to_numpy(v), tuple(target.shape)
    if values.ndim and values.shape != shape:
        raise UsageError(f"Cannot set an array of shape {shape} from one of shape {values.shape}.")
    arrays = backend.arrays
    source = arrays.from_numpy(np.broadcast_to(values, shape), arrays.device_of(target))
    arrays.assign([target], [source])
