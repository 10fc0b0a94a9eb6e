"""Seeds, reads and restores the global random generators."""

import _random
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


class _Memo:
    """Reading a generator costs a twentieth of a small step. Its memory shows if that is needed."""

    def __init__(self, owner: object, address: int, size: int) -> None:
        self.owner, self._memory = owner, (ctypes.c_char * size).from_address(address)
        self._bytes = b""
        self.state: Any = None

    def is_stale(self) -> bool:
        before, self._bytes = self._bytes, self._memory.raw
        return before != self._bytes or self.state is None


_python = random.random.__self__  # type: ignore[attr-defined]
_HEAD = object.__basicsize__  # The count of references.
_python_memo = _Memo(_python, id(_python) + _HEAD, _random.Random.__basicsize__ - _HEAD)
_numpy_memo = _Memo(None, 0, 0)
_MT19937_BYTES = 624 * 4 + 4  # Its key and its position.


def _python_state() -> Any:
    memo = _python_memo
    if memo.is_stale() or memo.state[2] != _python.gauss_next:  # A spare normal is kept apart.
        memo.state = random.getstate()
    return memo.state


def _numpy_state() -> Any:
    global _numpy_memo
    if (generator := np.random.get_bit_generator()) is not _numpy_memo.owner:
        if type(generator) is not np.random.MT19937:
            return np.random.get_state(legacy=False)
        _numpy_memo = _Memo(generator, generator.ctypes.state_address, _MT19937_BYTES)
    if _numpy_memo.is_stale() or _numpy_memo.state["has_gauss"]:
        _numpy_memo.state = np.random.get_state(legacy=False)
    return _numpy_memo.state


def capture(backends: Iterable[Backend]) -> RandomState:
    state = {"python": _python_state(), "numpy": _numpy_state()}
    for backend in backends:
        state[backend.name] = backend.arrays.random_state()
    return state


def restore(state: RandomState, backends: Iterable[Backend]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    _numpy_memo.state = None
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
