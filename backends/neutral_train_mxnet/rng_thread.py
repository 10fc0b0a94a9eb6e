"""Work that leaves MXNet's generators alone. They cannot be saved, but each thread has its own."""

import contextvars
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import mxnet as mx

Result = TypeVar("Result")

_THREAD_NAME = "neutral_train rng"


@cache
def _thread(pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, _THREAD_NAME)


def with_own_rng(work: Callable[[], Result]) -> Result:
    if threading.current_thread().name.startswith(_THREAD_NAME):
        return work()
    device = mx.current_context()

    def on_the_callers_device() -> Result:
        with mx.Context(device):
            return work()

    variables = contextvars.copy_context()
    return _thread(os.getpid()).submit(variables.run, on_the_callers_device).result()
