"""NumPy views of arrays' memory. They copy nothing, and a small sum costs less than an operator."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from mxnet import nd, numpy
from mxnet.base import _LIB, check_call
from numpy.typing import NDArray

from neutral_train.backend.contracts import Array

BFLOAT16 = np.dtype([("bfloat16", np.uint16)])
DENSE_TYPES = (nd.NDArray, numpy.ndarray)


def is_on_host(array: Array) -> bool:
    return bool(array.ctx.device_type != "gpu")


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


class CachedView:
    """A flat view that is made again only if the array's memory has moved."""

    def __init__(self, array: Array) -> None:
        self.array = array
        is_plain = type(array) in DENSE_TYPES and array.dtype != BFLOAT16
        self.is_viewable = is_plain and is_on_host(array)
        self._pointer = ctypes.c_void_p()
        self._address: int | None = None
        self._flat: NDArray[Any] | None = None

    def wait_and_view(self) -> NDArray[Any] | None:
        """Return None for an array that has no view, such as one on a GPU."""
        if not self.is_viewable:
            return None
        check_call(_LIB.MXNDArrayWaitToRead(self.array.handle))
        # Asked each time: an operator may have moved the array, or changed its layout.
        check_call(_LIB.MXNDArrayGetData(self.array.handle, ctypes.byref(self._pointer)))
        if self._flat is None or self._pointer.value != self._address:
            self._address = self._pointer.value
            self._flat = host_view(self.array).ravel()
        return self._flat


class HostViews:
    """Keeps the views of the last call, as the next mostly asks for the same arrays."""

    def __init__(self) -> None:
        self._ids: list[int] = []
        self._views: list[CachedView] = []

    def of(self, arrays: Sequence[Array]) -> list[CachedView]:
        if (ids := list(map(id, arrays))) != self._ids:
            known = dict(zip(self._ids, self._views, strict=True))
            self._views = [known.get(id(a)) or CachedView(a) for a in arrays]
            self._ids = ids
        return self._views
