"""Seeds, reads and restores the global random generators."""

import ctypes
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from neutral_train.backend.contracts import Backend

RandomState = dict[str, Any]


def seed_python_and_numpy(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)


_MT19937_BYTES = 624 * 4 + 4  # Its key and its position.
_last_read: dict[bytes, Any] = {}


def _numpy_state() -> Any:
    """`get_state` takes a tenth of a small step, so it is skipped if nothing has been drawn."""
    generator = np.random.get_bit_generator()
    if type(generator) is not np.random.MT19937:
        return np.random.get_state(legacy=False)
    key = ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES)
    if key not in _last_read or _last_read[key]["has_gauss"]:  # A spare normal is kept apart.
        _last_read.clear()
        _last_read[key] = np.random.get_state(legacy=False)
    return _last_read[key]


def capture(backends: Iterable[Backend]) -> RandomState:
    state = {"python": random.getstate(), "numpy": _numpy_state()}
    for backend in backends:
        state[backend.name] = backend.arrays.random_state()
    return state


def restore(state: RandomState, backends: Iterable[Backend]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    _last_read.clear()
    for backend in backends:
        if state.get(backend.name) is not None:
            backend.arrays.set_random_state(state[backend.name])


@contextmanager
def preserved(backends: list[Backend]) -> Iterator[None]:
    """Leave every generator that can be read as it was."""
    state = capture(backends)
    try:
        yield
    finally:
        restore(state, backends)


def undone_on_failure(backends: list[Backend], work: Callable[[], Any]) -> Any:
    state = capture(backends)
    try:
        return work()
    except BaseException:
        restore(state, backends)
        raise
