"""Freezing, listing and setting parameters."""

from typing import Any

import numpy as np

from neutral_train.backend.registry import backend_of, wrap_model
from neutral_train.backend.values import to_numpy
from neutral_train.errors import UsageError
from neutral_train.utils.checks import type_name


def freeze_module(module: Any) -> None:
    """Stop a module from training: its parameters, and its running statistics too.

    Unlike `requires_grad_(False)`, this also holds BatchNorm's statistics in training mode.

    Args:
        module: A model of either framework, or any part of one.

    Example:
        model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2))
        nt.freeze_module(model[0])
        assert len(nt.get_trainable_parameters(model)) == 2
    """
    wrap_model(module).set_frozen(True)


def unfreeze_module(module: Any) -> None:
    """Make all of a module trainable, running statistics included, whatever froze its parameters.

    Args:
        module: A model of either framework, or any part of one.
    """
    wrap_model(module).set_frozen(False)


def get_trainable_parameters(module: Any, with_name: bool = False) -> list[Any]:
    """List the parameters that get gradients. A shared one appears once.

    Args:
        module: A model of either framework, or any part of one.
        with_name: Give (name, parameter) pairs.

    Returns:
        The framework's own parameter objects, or those pairs.
    """
    named = wrap_model(module).parameters().items()
    return [(name, p.native) if with_name else p.native for name, p in named if p.is_trainable]


def set_value(t: Any, v: Any) -> None:
    """Overwrite a tensor in place, outside autograd. It keeps its dtype and its device.

    Args:
        t: A tensor or a parameter of either framework.
        v: An array of the same shape, or a single number to fill it with.

    Raises:
        UsageError: `t` is no tensor or parameter, or the shapes differ.
    """
    backend = backend_of(t)
    if backend is None or not backend.arrays.is_array(target := backend.arrays.array_of(t)):
        raise UsageError(f"set_value needs a framework's array or parameter, not {type_name(t)}.")
    values, shape = to_numpy(v), tuple(target.shape)
    if values.ndim and values.shape != shape:
        raise UsageError(f"Cannot set an array of shape {shape} from one of shape {values.shape}.")
    arrays = backend.arrays
    source = arrays.from_numpy(np.broadcast_to(values, shape), arrays.device_of(target))
    arrays.assign([target], [source])
