"""The loggers that a user has given: what each is sent, and their state."""

import copy
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from neutral_train.loggers.base import Logger, Status
from neutral_train.loggers.guarded import GuardedLogger
from neutral_train.loggers.points import Points, take_new


class LoggerList:
    def __init__(self) -> None:
        self._loggers: dict[str, GuardedLogger] = {}
        self._states: dict[str, Any] = {}  # Also of loggers that this start does not have.
        self._last_sent: dict[str, int] = {}
        self._early_images: list[tuple[str, NDArray[np.uint8], int]] = []
        self._status: Status | None = None  # Of the last `train`, once it has ended.
        self._has_loaded = False  # Then `_states` are newer than the loggers' own.

    def start(
        self, loggers: Sequence[Logger], work_dir: Path | None, start_iter: int, resumes: bool
    ) -> None:
        """A logger is opened by the first thing that it is sent."""
        self._loggers, self._status, self._has_loaded = {}, None, False
        seen: Counter[str] = Counter()
        for logger in loggers:
            seen[name := type(logger).__name__] += 1
            key = name if seen[name] == 1 else f"{name}#{seen[name]}"
            is_stateful = hasattr(logger, "state_dict")
            state = self._states.get(key) if is_stateful else None
            continues = resumes and (state is not None or not is_stateful)
            self._loggers[key] = GuardedLogger(logger, work_dir, continues, state)
        if not resumes:
            self._states = {}
        if not start_iter:
            self._last_sent = {}
        while self._early_images:
            self.log_image(*self._early_images.pop(0))

    def log_settings(self, settings: Mapping[str, Any]) -> None:
        for logger in self._loggers.values():
            logger.send("log_settings", copy.deepcopy(settings))

    def log_points(self, points: Points, names: Iterable[str]) -> None:
        for step, values in (
            take_new(points, names, self._last_sent) if self._status is None else ()
        ):
            for logger in self._loggers.values():
                logger.send("log_metrics", dict(values), step)

    def log_image(self, tag: str, pixels: NDArray[np.uint8], step: int) -> None:
        if not self._loggers:  # Only `train` finds out which tracked run it belongs to.
            self._early_images.append((tag, pixels, step))
        for logger in self._loggers.values():
            logger.send("log_image", tag, pixels, step)
        if self._status is not None:
            self.close(self._status)

    def flush(self) -> None:
        for logger in self._loggers.values():
            logger.flush()

    def close(self, status: Status) -> None:
        self._status = status
        for logger in self._loggers.values():
            logger.close(status)
        self._states = self.state_dict()["states"]

    def state_dict(self) -> dict[str, Any]:
        own = {} if self._has_loaded else {k: each.state() for k, each in self._loggers.items()}
        states = {key: state for key, state in (self._states | own).items() if state is not None}
        return {"states": states, "last_sent": dict(self._last_sent)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._states, self._last_sent = dict(state["states"]), dict(state["last_sent"])
        self._has_loaded = True
