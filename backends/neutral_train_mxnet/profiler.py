"""Names for the step's phases in `mx.profiler`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

from mxnet import profiler

from neutral_train_mxnet import compat

_NO_SCOPE = nullcontext()


def profiled(phase: str) -> AbstractContextManager[object]:
    # MXNet keeps each task's times for ever, also while the profiler is off.
    return _timed(_task(phase)) if compat.is_profiling else _NO_SCOPE


@cache
def _task(phase: str) -> Any:
    return profiler.Domain("neutral_train").new_task(f"neutral_train.{phase}")


@contextmanager
def _timed(task: Any) -> Iterator[None]:
    task.start()
    try:
        yield
    finally:
        task.stop()
