"""A logger whose faults do not reach the run."""

import copy
import logging
import threading
from collections import deque
from contextlib import nullcontext
from pathlib import Path
from time import monotonic
from typing import Any

from neutral_train.backend import random_state
from neutral_train.config.argument_values import masked
from neutral_train.errors import UsageError
from neutral_train.loggers.base import Logger, Status
from neutral_train.utils.text import cause_line

_log = logging.getLogger("neutral_train")

_MOST_CALLS_WAITING = 10_000
# A client may try for minutes to reach a server that is down. After a call that took more than
# `_SLOW` seconds to fail, the next ones wait `_PAUSE` times as long.
_SLOW, _PAUSE = 0.1, 10


class GuardedLogger:
    """Serves one call of `train`. It opens the logger when there is first something to log.

    A call that fails is not repeated, as part of it may have arrived.
    """

    def __init__(self, logger: Logger, work_dir: Path | None, resumes: bool, state: Any) -> None:
        self._logger, self._work_dir, self._resumes, self._state = logger, work_dir, resumes, state
        self._waiting: deque[tuple[str, tuple[Any, ...]]] = deque(maxlen=_MOST_CALLS_WAITING)
        self._pause_ends = 0.0
        self._is_open = self._cannot_open = self._has_warned = False
        self._lock = threading.RLock()  # Images may be logged from any thread.
        self._thread = threading.current_thread()

    def send(self, method: str, *arguments: Any) -> None:
        with self._lock:
            if self._open():
                self._waiting.append((method, arguments))
                if monotonic() >= self._pause_ends:
                    self._catch_up()

    def flush(self) -> None:
        if self._is_open:
            self.send("flush")

    def close(self, status: Status) -> None:
        with self._lock:
            if self._is_open:
                self._catch_up()
                self._attempt("close", status)
                self.state()
                self._is_open, self._resumes = False, True

    def state(self) -> Any:
        """Return the logger's state. One that could not be opened keeps that of the checkpoint."""
        if self._is_open and hasattr(self._logger, "state_dict"):
            try:
                self._state = self._logger.state_dict()
            except Exception as error:
                self._warn("state_dict", error)
        return self._state if self._resumes or self._is_open else None

    def _open(self) -> bool:
        if not (self._is_open or self._cannot_open):
            state = copy.deepcopy(self._state)  # It may still be the logger's own objects.
            has_loaded = state is None or self._attempt("load_state_dict", state)
            self._is_open = has_loaded and self._attempt("open", self._work_dir, self._resumes)
            self._cannot_open = not self._is_open
        return self._is_open

    def _catch_up(self) -> None:
        while self._waiting:
            method, arguments = self._waiting.popleft()
            started = monotonic()
            if not self._attempt(method, *arguments) and (took := monotonic() - started) > _SLOW:
                self._pause_ends = monotonic() + _PAUSE * took
                return

    def _attempt(self, method: str, *arguments: Any) -> bool:
        # MLflow names a run with Python's generator, which must not change the training.
        is_training = threading.current_thread() is self._thread
        try:
            with random_state.preserved([]) if is_training else nullcontext():
                getattr(self._logger, method)(*arguments)
        except Exception as error:
            if method == "open" and isinstance(error, UsageError):
                raise
            self._warn(method, error)
            return False
        return True

    def _warn(self, method: str, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                "%s.%s failed with %s: %s. Training goes on, %s.",
                *(type(self._logger).__name__, method, type(error).__name__),
                masked(cause_line(error)).removesuffix("."),
                "and this logger may miss values" if self._is_open else "without this logger",
            )
