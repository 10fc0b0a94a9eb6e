"""Takes a run back to its last update, as if the batches since had never been asked for."""

import copy
from collections import deque
from collections.abc import Callable
from typing import Any

from neutral_train.backend import random_state
from neutral_train.backend.registry import imported_backends
from neutral_train.engine.frozen_state import FrozenState
from neutral_train.engine.hook_list import HookList
from neutral_train.engine.metric_storage import MetricStorage
from neutral_train.engine.progress import Progress
from neutral_train.engine.stream import BatchStream

_BEFORE_THE_UPDATE = ("before_epoch", "before_iter", "after_backward", "_after_restart")


class Rollback:
    """`remember` runs before each update, so it keeps only what can change before the next."""

    def __init__(
        self,
        progress: Progress,
        stream: BatchStream,
        metrics: MetricStorage,
        hooks: HookList,
        scheduler: Callable[[], Any],
    ) -> None:
        self._progress, self._stream, self._metrics = progress, stream, metrics
        self._hooks, self._scheduler = hooks, scheduler

    def start(self, switches: FrozenState) -> None:
        self._backends = imported_backends()
        self._parts: list[Any] = []
        has_windows = self._progress.accumulate > 1
        hooks = self._hooks.listening_to(*_BEFORE_THE_UPDATE, *["after_iter"] * has_windows)
        may_restart = self._progress.epoch_len is None and not self._progress.by_epoch
        has_users = any(hook._is_users for hook in hooks)
        if has_windows or may_restart or has_users:
            stateful = [hook for hook in hooks if hook.checkpointable]
            self._parts = [self._metrics, self._scheduler(), *stateful, *[switches] * has_users]

    def remember(self) -> None:
        self._counters = vars(self._progress).copy()
        self._random = random_state.capture(self._backends)
        self._place = self._stream.state_dict(cheaply=True)
        if self._parts:
            self._states = [_detached(part.state_dict()) for part in self._parts]

    def rewind(self) -> None:
        # `cur_iter` stays on the iteration that failed.
        vars(self._progress).update({k: v for k, v in self._counters.items() if "num_" in k})
        self._stream.load_state_dict(self._place)
        for part, state in zip(self._parts, self._states if self._parts else (), strict=True):
            part.load_state_dict(state)
        random_state.restore(self._random, self._backends)


def _detached(state: Any) -> Any:
    """Copy the containers, which a hook may go on to change. Arrays would cost too much."""
    if type(state) is dict and len(state) < 64:
        return {key: _detached(value) for key, value in state.items()}
    return copy.copy(state) if isinstance(state, (dict, list, set, deque)) else state
