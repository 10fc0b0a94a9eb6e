"""Moves a whole batch to the model."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from neutral_train.backend.contracts import Arrays, Backend, Device, Model
from neutral_train.backend.registry import backend_of, backend_of_array, imported_backends
from neutral_train.backend.values import to_numpy
from neutral_train.errors import UsageError
from neutral_train.utils.checks import type_name
from neutral_train.utils.nested import children, leaves, rebuild


class Placement:
    """Turns every array in a batch into a native one on `device`. Containers keep their type.

    Native arrays keep their type. Floats from NumPy or from another framework become `float_type`,
    if one is given, because NumPy's default of float64 is rarely what a model computes in.
    """

    def __init__(self, arrays: Arrays, device: Device, float_type: str | None = None) -> None:
        self._arrays = arrays
        self._device = device
        self._float_type = float_type
        self._move: Callable[[Any, Device], Any] = arrays.move
        self._made_on = device  # Where NumPy's arrays become native ones.
        self._narrow: Callable[[Any], Any] | None = None
        self._handlers: dict[type, Callable[[Any], Any]] = {
            list: lambda node: [self(item) for item in node],
            tuple: lambda node: tuple([self(item) for item in node]),
        }

    @classmethod
    def for_model(cls, arrays: Arrays, model: Model, has_targets: bool = False) -> "Placement":
        """With `has_targets`, only a batch's first item is the model's: labels are not rounded."""
        placement = cls._for_batches(arrays, model.device, model.float_type)
        probe = arrays.from_numpy(np.zeros(1, model.float_type), model.device)
        if model.narrow(probe) is not probe:
            placement._narrow = model.narrow
            if has_targets:
                inputs, targets = (
                    cls.for_model(arrays, model),
                    cls._for_batches(arrays, model.device, "float32"),
                )
                placement._handlers = dict.fromkeys(
                    (list, tuple), lambda b: type(b)([inputs(b[0]), *map(targets, b[1:])])
                )
        return placement

    @classmethod
    def _for_batches(cls, arrays: Arrays, device: Device, float_type: str) -> "Placement":
        placement = cls(arrays, device, float_type)
        if arrays.sends_ahead(device):
            placement._move, placement._made_on = arrays.send, arrays.resolve_device("cpu")
        return placement

    def __call__(self, node: Any) -> Any:
        handler = self._handlers.get(type(node))
        if handler is None:
            handler = self._handlers[type(node)] = self._handler_for(node)
        return handler(node)

    def _handler_for(self, node: Any) -> Callable[[Any], Any]:
        if self._arrays.is_array(node):
            return lambda array: self._move(array, self._device)
        if isinstance(node, np.ndarray):
            return self._from_numpy
        if backend_of_array(node) is not None:
            return lambda array: self._from_numpy(to_numpy(array))
        can_move_itself = callable(getattr(node, "to", None))
        # Part of a PackedSequence must stay on the host, which its own `to` knows.
        if children(node) is not None and not (can_move_itself and isinstance(node, tuple)):
            return self._container
        if (owner := backend_of(node)) and owner.arrays.unpack_batch(node) is not None:
            return lambda batch: self(owner.arrays.unpack_batch(batch))
        return self._move_itself if can_move_itself else lambda leaf: leaf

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
        array = self._arrays.from_numpy(values, self._made_on)
        if self._made_on is not self._device:
            array = self._move(array, self._device)
        return self._narrow(array) if self._narrow and dtype.kind == "f" else array


def get_device(x: Any) -> Device:
    """Return the native device of `x`: an array, a parameter or a model."""
    backend = backend_of(x)
    if backend is not None and backend.is_model(x):
        return backend.model(x).device
    if backend is None or not backend.arrays.is_array(array := backend.arrays.array_of(x)):
        raise UsageError(f"get_device needs a framework's array or model, not {type_name(x)}.")
    return backend.arrays.device_of(array)


def to_device(batch: Any, device: Any) -> Any:
    """Return `batch` with every array on `device`, in the same containers and types.

    NumPy arrays become native ones. A name such as "cuda:0" takes its framework from the batch's
    other arrays, or from the only framework that is imported.
    """
    backend = backend_of(device) or _backend_for(batch)
    if backend is None:
        if device == "cpu":
            return batch
        raise UsageError(
            f"Cannot tell which framework's {device!r} is meant. Pass nt.get_device(model)."
        )
    return Placement(backend.arrays, backend.arrays.resolve_device(device))(batch)


def _backend_for(batch: Any) -> Backend | None:
    candidates = set(filter(None, map(backend_of_array, leaves(batch)))) or set(imported_backends())
    return candidates.pop() if len(candidates) == 1 else None
