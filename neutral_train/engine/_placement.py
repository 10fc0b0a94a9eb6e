"""Moves a whole batch to the model."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from neutral_train._nested import children, rebuild
from neutral_train.backend._convert import to_numpy
from neutral_train.backend.contracts import Arrays, Device
from neutral_train.backend.registry import backend_of_array


class Placement:
    """Turns every array in a batch into a native one on `device`. Containers keep their type.

    Native arrays keep their type. Floats from NumPy or from another framework become `float_type`,
    if one is given, because NumPy's default of float64 is rarely what a model computes in.
    """

    def __init__(self, arrays: Arrays, device: Device, float_type: str | None = None) -> None:
        self._arrays = arrays
        self._device = device
        self._float_type = float_type
        self._handlers: dict[type, Callable[[Any], Any]] = {
            list: lambda node: [self(item) for item in node],
            tuple: lambda node: tuple([self(item) for item in node]),
        }

    def __call__(self, node: Any) -> Any:
        handler = self._handlers.get(type(node))
        if handler is None:
            handler = self._handlers[type(node)] = self._handler_for(node)
        return handler(node)

    def _handler_for(self, node: Any) -> Callable[[Any], Any]:
        if self._arrays.is_array(node):
            return lambda array: self._arrays.move(array, self._device)
        if isinstance(node, np.ndarray):
            return self._from_numpy
        if backend_of_array(node) is not None:
            return lambda array: self._from_numpy(to_numpy(array))
        if children(node) is not None:
            return self._container
        if callable(getattr(node, "to", None)):
            return self._move_itself
        return lambda leaf: leaf

    def _move_itself(self, node: Any) -> Any:
        """Batch classes such as those of graph libraries have a `to(device)` of their own."""
        moved = node.to(self._device)
        return node if moved is None else moved

    def _container(self, node: Any) -> Any:
        return rebuild(node, [(key, self(child)) for key, child in children(node) or ()])

    def _from_numpy(self, values: NDArray[Any]) -> Any:
        dtype = values.dtype
        if dtype.kind not in "biufc":  # Text and objects stay on the host.
            return values
        if dtype.kind == "f" and self._float_type:
            values = values.astype(self._float_type, copy=False)
        elif not dtype.isnative:
            values = values.astype(dtype.newbyteorder("="))
        return self._arrays.from_numpy(values, self._device)
