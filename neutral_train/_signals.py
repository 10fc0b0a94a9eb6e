"""Turns a request to terminate into a clean stop."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import FrameType
from typing import Any

from neutral_train.errors import TrainingInterrupted

STOP_SIGNAL_NAMES = ("SIGTERM", "SIGUSR1", "SIGINT")


class StopSignals:
    def __init__(self, request_stop: Callable[[], None]) -> None:
        self._request_stop = request_stop
        self.received: int | None = None
        self._replaced: dict[int, Any] = {}
        self._pid = os.getpid()

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Off the main thread, where Python delivers no signal, this does nothing."""
        if threading.current_thread() is threading.main_thread():
            for name in STOP_SIGNAL_NAMES:
                if hasattr(signal, name):
                    self._replace(getattr(signal, name), self._on_signal)
        try:
            yield
        finally:
            for number, handler in self._replaced.items():
                signal.signal(number, handler)
        self.raise_if_received()

    def raise_if_received(self) -> None:
        if self.received is not None:
            _unjam_process_pools()
            raise TrainingInterrupted(self.received)

    def _replace(self, number: int, handler: Any) -> None:
        # An ignored signal is the launcher's choice, and a handler from C cannot be put back.
        if number not in self._replaced and signal.getsignal(number) not in (signal.SIG_IGN, None):
            self._replaced[number] = signal.signal(number, handler)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # A forked helper has inherited this handler.
            if number == signal.SIGTERM:  # That is how its pool ends it.
                os._exit(0)
            return
        if self.received is not None:
            if number == signal.SIGINT:
                raise KeyboardInterrupt
            return
        self.received = number
        self._request_stop()
        if hasattr(signal, "SIGCHLD"):
            # The same signal may kill a loader's workers, and PyTorch would raise in mid-update.
            self._replace(signal.SIGCHLD, signal.SIG_DFL)
        notice = f"\n{signal.Signals(number).name}: finishing this update and saving."
        with suppress(OSError):  # Not through logging, which may be what was interrupted.
            os.write(2, f"{notice} Ctrl-C now stops at once.\n".encode())


def _unjam_process_pools() -> None:
    """Python would wait for ever at exit for a pool, such as Gluon's, that a signal has hit."""
    finalizers = getattr(sys.modules.get("multiprocessing.util"), "_finalizer_registry", {})
    for finalizer in list(finalizers.values()):
        if getattr(getattr(finalizer, "_callback", None), "__name__", "") == "_terminate_pool":
            finalizer._callback = partial(_terminate_pool_anyway, finalizer._callback)


def _terminate_pool_anyway(terminate: Callable[..., None], *parts: Any) -> None:
    with suppress(AttributeError, ValueError):
        waiting, tasks, results, *_ = parts
        new_lock = sys.modules["multiprocessing"].Lock
        tasks._rlock, results._wlock = new_lock(), new_lock()  # A dead worker may hold the old.
        waiting.put(None)  # The thread that sends this dies if it cannot replace a worker.
    terminate(*parts)
