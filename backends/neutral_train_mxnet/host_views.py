"""NumPy views of arrays' memory. They copy nothing, and a small sum costs less than an operator."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from mxnet import nd
from mxnet.base import _LIB, check_call
from numpy.typing import NDArray

from neutral_train.backend.contracts import Array

BFLOAT16 = np.dtype([("bfloat16", np.uint16)])


def is_on_host(array: Array) -> bool:
    return bool(array.context.device_type != "gpu")


def host_view(array: Array, writable: bool = False) -> NDArray[Any]:
    """Wait for a dense CPU array, then view its memory. Drop the view before `array` changes."""
    if writable:
        check_call(_LIB.MXNDArrayWaitToWrite(array.handle))
    else:
        array.wait_to_read()
    dtype, shape = np.dtype(array.dtype), array.shape
    if 0 in shape:
        return np.empty(shape, dtype)
    pointer = ctypes.c_void_p()
    check_call(_LIB.MXNDArrayGetData(array.handle, ctypes.byref(pointer)))
    return np.asarray(_Memory(array, pointer.value or 0, shape, dtype, writable))


class _Memory:
    """Offers NumPy an NDArray's memory, and keeps that array alive for as long as the view."""

    def __init__(
        self, owner: Array, address: int, shape: Any, dtype: np.dtype[Any], writable: bool
    ) -> None:
        self._owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (address, not writable),
            "shape": shape,
            "typestr": dtype.str,
        }


class View:
    def __init__(self, array: Array, writable: bool) -> None:
        self.array = array
        self._writable = writable
        is_plain = type(array) is nd.NDArray and array.dtype != BFLOAT16
        self.is_possible = is_plain and is_on_host(array)
        self._pointer = ctypes.c_void_p()
        self._reference = ctypes.byref(self._pointer)
        self._address: int | None = None
        self._flat: NDArray[Any] | None = None

    def when_computed(self) -> NDArray[Any] | None:
        """Return None for an array that has no view, such as one on a GPU."""
        if not self.is_possible:
            return None
        if status := _LIB.MXNDArrayWaitToRead(self.array.handle):
            check_call(status)
        return self.now()

    def now(self) -> NDArray[Any]:
        # Asked each time: an operator may have moved the array, or changed its layout.
        if status := _LIB.MXNDArrayGetData(self.array.handle, self._reference):
            check_call(status)
        if self._flat is None or self._pointer.value != self._address:
            self._address = self._pointer.value
            self._flat = host_view(self.array, self._writable).ravel()
        return self._flat


class HostViews:
    """Keeps the views of the last call, as the next mostly asks for the same arrays."""

    def __init__(self, writable: bool = False) -> None:
        self._writable = writable
        self._ids: list[int] = []
        self._views: list[View] = []

    def of(self, arrays: Sequence[Array]) -> list[View]:
        if (ids := list(map(id, arrays))) != self._ids:
            known = dict(zip(self._ids, self._views, strict=True))
            self._views = [known.get(id(a)) or View(a, self._writable) for a in arrays]
            self._ids = ids
        return self._views
