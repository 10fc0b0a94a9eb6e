"""NumPy views of the arrays that every step reads. A small sum costs less than an operator call."""

import ctypes
from collections.abc import Sequence
from typing import Any

from mxnet import nd
from mxnet.base import _LIB, check_call
from numpy.typing import NDArray

from neutral_train.backend.contracts import Array
from neutral_train_mxnet._arrays import BFLOAT16, host_view, is_on_host


class _View:
    def __init__(self, array: Array) -> None:
        self.array = array
        is_plain = type(array) is nd.NDArray and array.dtype != BFLOAT16
        self._is_possible = is_plain and is_on_host(array)
        self._address: int | None = None
        self._flat: NDArray[Any] | None = None

    def when_computed(self) -> NDArray[Any] | None:
        if not self._is_possible:
            return None
        handle, pointer = self.array.handle, ctypes.c_void_p()
        check_call(_LIB.MXNDArrayWaitToRead(handle))
        # Asked each time: an operator may have moved the array, or changed its layout.
        check_call(_LIB.MXNDArrayGetData(handle, ctypes.byref(pointer)))
        if self._flat is None or pointer.value != self._address:
            self._address, self._flat = pointer.value, host_view(self.array).ravel()
        return self._flat


class HostViews:
    """Keeps the views of the last call, as the next mostly asks for the same arrays."""

    def __init__(self) -> None:
        self._last: dict[int, _View] = {}

    def __call__(self, arrays: Sequence[Array]) -> list[NDArray[Any] | None]:
        """Wait for the arrays, and return flat views. An array on a GPU gets None."""
        views = [self._last.get(id(array)) or _View(array) for array in arrays]
        self._last = {id(view.array): view for view in views}
        return [view.when_computed() for view in views]
