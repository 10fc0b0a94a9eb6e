"""Work that leaves MXNet's generators alone. They cannot be saved, but each thread has its own."""

import contextvars
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, TypeVar

import mxnet as mx

from neutral_train_mxnet.numpy_mode import current_mode, mode

Result = TypeVar("Result")

_THREAD_NAME = "neutral_train rng"


@cache
def _thread(pid: int) -> SimpleQueue[tuple[Callable[[], Any], Future[Any]]]:
    """A daemon, unlike an executor's: a dataset that hangs in it must not hold up the exit."""
    tasks: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()

    def serve(work: Callable[[], Any], future: Future[Any]) -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    def loop() -> None:
        while True:
            serve(*tasks.get())

    threading.Thread(target=loop, name=_THREAD_NAME, daemon=True).start()
    return tasks


def with_own_rng(work: Callable[[], Result]) -> Result:
    if threading.current_thread().name.startswith(_THREAD_NAME):
        return work()
    device, callers_mode = mx.current_context(), current_mode()

    def as_the_caller() -> Result:
        with mx.Context(device), mode(*callers_mode):
            return work()

    future: Future[Result] = Future()
    _thread(os.getpid()).put((partial(contextvars.copy_context().run, as_the_caller), future))
    try:
        # Python runs a signal's handler only when the main thread wakes, and none may wake it.
        while not wait([future], timeout=0.1).done:
            pass
        return future.result()
    finally:
        if not future.done():  # The wait was cut short, and that thread may never come back.
            _thread.cache_clear()
