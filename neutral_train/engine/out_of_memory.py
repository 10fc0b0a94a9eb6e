"""Surviving a call that runs out of memory."""

import gc
import traceback
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from neutral_train.backend.registry import imported_backends

Result = TypeVar("Result")


def safe_run(fn: Callable[..., Result], inputs: Mapping[str, Any]) -> tuple[int, Result | None]:
    """Return `(0, fn(**inputs))`, or `(1, None)` if that runs out of memory.

    The failed call's arrays are freed by then, so a smaller one can follow. Other errors pass
    through. This waits for MXNet's queue, where such an error would otherwise surface later.
    """
    try:
        return 0, _call_and_wait(fn, inputs)
    except Exception as error:
        if not _is_out_of_memory(error):
            raise
        traceback.clear_frames(error.__traceback__)  # The frames hold the call's arrays.
    gc.collect()
    for backend in imported_backends():
        backend.arrays.release_memory()
    return 1, None


torch_safe_run = safe_run


def _call_and_wait(fn: Callable[..., Result], inputs: Mapping[str, Any]) -> Result:
    result = fn(**inputs)
    for backend in imported_backends():
        backend.arrays.synchronize()
    return result


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or any(
        backend.arrays.is_out_of_memory(error) for backend in imported_backends()
    )
