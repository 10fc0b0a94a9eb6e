"""Turns a signal into this process's request to stop.

The ranks then agree on it in `DataParallel.vote`, in distributed/data_parallel.py.
"""

import _thread
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import FrameType
from typing import Any

from neutral_train.errors import TrainingInterrupted
from neutral_train.utils.launchers import STOP_SIGNAL_NAMES

_SECONDS_OF_PATIENCE = 10.0


class StopTimeout(BaseException):
    """Ends a wait that holds up a stop. No `except Exception` in a dataset may swallow it."""


def is_notebook_interrupt(number: int) -> bool:
    """A kernel outlives the run, so there is no exit status to give, and the cell can go on."""
    kernel = getattr(sys.modules.get("ipykernel.kernelbase"), "Kernel", None)
    return number == signal.SIGINT and kernel is not None and bool(kernel.initialized())


class StopSignals:
    """`can_be_cut_short(by_signal)` says whether `StopTimeout` may be raised right now."""

    def __init__(
        self, request_stop: Callable[[], None], can_be_cut_short: Callable[[bool], bool]
    ) -> None:
        self._request_stop, self._can_be_cut_short = request_stop, can_be_cut_short
        self.received: int | None = None
        self._replaced: dict[int, Any] = {}
        self._pid = os.getpid()
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._running = threading.Lock()
        self._deadline: float | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Off the main thread, where Python delivers no signal, this does nothing."""
        if threading.current_thread() is threading.main_thread():
            for name in STOP_SIGNAL_NAMES:
                if hasattr(signal, name):
                    self._replace(getattr(signal, name), self._on_signal)
            if hasattr(signal, "SIGURG"):  # By default it is ignored, so a late one does no harm.
                self._replace(signal.SIGURG, self._on_deadline)
        try:
            with self._running:
                yield
        finally:
            for number, handler in self._replaced.items():
                signal.signal(number, handler)
        self.raise_if_received()

    def set_deadline(self) -> None:
        """A stop has been asked for. It must not wait for ever for a loader."""
        if self._deadline is None and getattr(signal, "SIGURG", None) in self._replaced:
            self._deadline = time.monotonic() + _SECONDS_OF_PATIENCE
            # Not `threading`, whose locks the code that a signal has interrupted may hold.
            _thread.start_new_thread(_wake_the_main_thread, (self._running,))

    def _on_deadline(self, number: int, frame: FrameType | None) -> None:
        is_late = os.getpid() == self._pid and time.monotonic() >= (self._deadline or math.inf)
        if is_late and self._can_be_cut_short(self.received is not None):
            self._deadline = math.inf
            raise StopTimeout(f"loading or evaluating went on for over {_SECONDS_OF_PATIENCE:g} s")

    def notice_a_lost_launcher(self) -> None:
        """torchrun dies of SIGUSR1, and its workers would train on with nobody to stop them."""
        if self._launcher is not None and os.getppid() != self._launcher and not self.received:
            self._stop(signal.SIGHUP, "torchrun has ended")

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
        self._stop(number, signal.Signals(number).name)
        if hasattr(signal, "SIGCHLD"):
            # The same signal may kill a loader's workers, and PyTorch would raise in mid-update.
            self._replace(signal.SIGCHLD, signal.SIG_DFL)

    def _stop(self, number: int, reason: str) -> None:
        self.received = number
        self._request_stop()
        self.set_deadline()
        notice = f"\n{reason}: finishing this update and saving. Ctrl-C now stops at once.\n"
        with suppress(OSError):  # Not through logging, which may be what was interrupted.
            os.write(2, notice.encode())


def _wake_the_main_thread(running: threading.Lock) -> None:
    """It holds only the lock, or a Trainer that was dropped would live until this thread ends."""
    seconds = _SECONDS_OF_PATIENCE
    while not running.acquire(timeout=seconds):
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
        seconds = 0.5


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
