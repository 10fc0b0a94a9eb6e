"""Lets a view of an MXNet array hold on to that array's handle, as NumPy's views do to their base.

MXNet counts the users of an array's memory, but does not say. This way Python's own count shows
whether a weight can be read or written behind Gluon's back.
"""

import ctypes
import gc
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterable
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.base import _LIB, check_call

# Each takes an array's handle first, and last the place for a handle on the same memory.
_VIEW_MAKERS = (
    *("MXNDArrayAt", "MXNDArrayAt64", "MXNDArraySlice", "MXNDArraySlice64"),
    *("MXNDArrayReshape64", "MXNDArrayDetach", "MXShallowCopyNDArray"),
)
_KINDS = (mx.nd.NDArray, mx.np.ndarray)


def has_views(array: Any) -> bool:
    return sys.getrefcount(array.handle) > 2


def _noting_the_base(function: Callable[..., int], is_export: bool) -> Callable[..., int]:
    def noted(handle: Any, *args: Any) -> int:
        # When another library lets go of an export cannot be seen, so that one lasts.
        (handle if is_export else args[-1]._obj).base = handle
        return function(handle, *args)

    return noted


for _name in (*_VIEW_MAKERS, "MXNDArrayToDLPack"):
    setattr(_LIB, _name, _noting_the_base(getattr(_LIB, _name), _name not in _VIEW_MAKERS))


def find_views(arrays: Iterable[Any]) -> None:
    """For those that were made before this module was imported, or by `array.grad`."""
    bases = sorted(((*_span(each), each) for each in arrays if _is_dense(each)), key=lambda b: b[0])
    starts = [start for start, _, _ in bases]
    for other in gc.get_referrers(*_KINDS) if bases else ():
        if type(other) in _KINDS and hasattr(other, "handle") and _is_dense(other):
            start, end, base = bases[bisect_right(starts, first := _span(other)[0]) - 1]
            if start <= first < end and other is not base:
                other.handle.base = base.handle


def _is_dense(array: Any) -> bool:
    return bool(array.stype == "default" and array.shape is not None and array.size)


def _span(array: Any) -> tuple[int, int]:
    address = ctypes.c_void_p()
    check_call(_LIB.MXNDArrayGetData(array.handle, ctypes.byref(address)))
    start = address.value or 0
    return start, start + array.size * np.dtype(array.dtype).itemsize
