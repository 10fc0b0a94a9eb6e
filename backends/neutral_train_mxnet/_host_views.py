"""NumPy views of the arrays that every step uses. A small sum costs less than an operator call."""

import ctypes
from collections.abc import Sequence
from typing import Any

from mxnet import nd
from mxnet.base import _LIB, check_call
from numpy.typing import NDArray

from neutral_train.backend.contracts import Array
from neutral_train_mxnet._arrays import BFLOAT16, host_view, is_on_host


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
