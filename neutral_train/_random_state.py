"""Seeds, reads and restores the global random generators."""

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


def capture(backends: Iterable[Backend]) -> RandomState:
    state = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
    return state | {backend.name: backend.arrays.random_state() for backend in backends}


def restore(state: RandomState, backends: Iterable[Backend]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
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
