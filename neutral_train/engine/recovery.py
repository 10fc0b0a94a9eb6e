"""After a failure, takes a run back to its last update and saves it there."""

import copy
import logging
from collections import deque
from contextlib import suppress
from typing import Any, NamedTuple, cast

import numpy as np

from neutral_train.backend import random_state
from neutral_train.backend.registry import imported_backends
from neutral_train.distributed.strategy import Failure
from neutral_train.engine.saving import Saver
from neutral_train.engine.signals import StopSignals, StopTimeout
from neutral_train.engine.stages import is_users_hook
from neutral_train.engine.state import Phase, RunState
from neutral_train.engine.step import TrainStep
from neutral_train.errors import DistributedError, NonFiniteError

_log = logging.getLogger("neutral_train")

_BEFORE_THE_UPDATE = ("before_epoch", "before_iter", "after_backward", "on_stream_restart")
_MOST_KEYS_TO_ENTER = 64  # A larger dict is taken for a table, and only its top level is copied.


class _Snapshot(NamedTuple):
    counts: tuple[int, int, int, int]
    last_rates: list[float]
    random: random_state.RandomState
    place: dict[str, Any]
    states: list[tuple[Any, Any]]
    journal: list[tuple[str, float, int, bool]]  # The metrics since, some of the update before.


class Recovery:
    def __init__(
        self, state: RunState, step: TrainStep, saver: Saver, signals: StopSignals
    ) -> None:
        self._state, self._step, self._saver, self._signals = state, step, saver, signals
        self._backends = imported_backends()
        # `remember` runs before each update, so it keeps only what can change before the next.
        self._parts: list[Any] = []
        has_windows = state.progress.accumulate > 1
        hooks = state.hooks.listening_to(*_BEFORE_THE_UPDATE, *["after_iter"] * has_windows)
        may_restart = state.progress.epoch_len is None and not state.progress.by_epoch
        has_users = any(map(is_users_hook, hooks))
        if has_windows or may_restart or has_users:
            stateful = [hook for hook in hooks if hook.checkpointable]
            self._parts = [state.metrics, *stateful, *[state.frozen] * has_users]
        # A bad update that is read late is found after the schedule has moved on.
        self._needs_schedulers = bool(self._parts) or step.may_read_late
        self._last = self._earlier = cast(_Snapshot, None)

    def remember(self) -> None:
        """The run stands between two updates."""
        state = self._state
        state.progress.caveat = None
        self._step.begin_window()
        parts = [*state.schedulers, *self._parts] if self._needs_schedulers else ()
        self._earlier, self._last = (
            self._last,
            _Snapshot(
                state.progress.counts(),
                state.progress.last_rates,
                random_state.capture(self._backends),
                state.stream.state_dict(cheaply=True),
                [(part, _detached(part.state_dict())) for part in parts],
                [],
            ),
        )
        if self._parts and self._step.may_read_late:
            state.metrics.journal = self._last.journal

    def earlier_failure(self, error: BaseException) -> NonFiniteError | None:
        """The update before may have been bad, and not read yet."""
        self._knows_last_update = True
        try:
            self._step.catch_up()
        except NonFiniteError as earlier:
            # Ranks must stay with the error that they have shared. A resume meets this one again.
            if isinstance(error, Exception) and self._state.strategy.world_size == 1:
                return earlier
        except Exception:  # A device that has just failed may fail again.
            self._knows_last_update = False
        return None

    def save_last_update(self, error: BaseException) -> bool:
        """Return whether `error` was only part of a stop, which is now complete."""
        state, signals = self._state, self._signals
        was_fetching = state.stream.is_fetching
        is_in_step = state.phase is Phase.STEP and not was_fetching
        # No rank can have updated without the one that has failed.
        is_exact = self._go_back(trusts_own_step=isinstance(error, DistributedError))
        own = Failure(
            can_save=is_exact and not isinstance(error, KeyboardInterrupt) and self._is_finite(),
            is_part_of_stop=isinstance(error, StopTimeout)
            or bool(signals.received and was_fetching),
            num_iters_completed=state.progress.num_iters_completed,
            signal=signals.received,
        )
        failure = state.strategy.agree_on_failure(error, own, is_in_step)
        if not failure.can_save:
            return False
        signals.received = signals.received or failure.signal
        try:
            if self._saver.is_saved:
                self._saver.gather()  # For `on_exception`, which may save too.
            else:
                _log.info("Saved the last update as %s.", self._saver.save_periodic())
        except Exception as second:  # It must not hide the first one.
            _log.error("The last update could not be saved: %s", second)
            return False
        finally:
            state.hooks.running = None
        return failure.is_part_of_stop

    def _go_back(self, trusts_own_step: bool) -> bool:
        """Leave a state that `train` can go on from. Return whether it is an update's, exactly."""
        state, step = self._state, self._step
        progress, hooks = state.progress, state.hooks
        is_exact = False
        if step.failed_window or state.phase in (Phase.BEFORE_UPDATE, Phase.STEP):
            is_exact = bool(step.failed_window) or not step.may_have_changed_weights(
                trusts_own_step
            )
            try:
                step.give_up_window()
                self._roll_back()
            except Exception:  # A framework that has just failed may fail again.
                is_exact = False
            if not is_exact:
                progress.caveat = "the file was saved after a failure in the middle of a step."
        elif state.phase is Phase.AFTER_UPDATE:
            cursor = hooks.cursor(running_hook_is_done=False)
            is_exact = cursor is not None or hooks.running is None
            progress.unfinished = cursor or hooks.cursor_at_end()
        state.phase, hooks.running, state.stream.is_fetching = Phase.BETWEEN_UPDATES, None, False
        progress.num_iters_in_window, progress.ends_window = 0, True
        self._saver.drop_requests_of_update()
        return is_exact and self._knows_last_update

    def _roll_back(self) -> None:
        state, progress, snapshot = self._state, self._state.progress, self._last
        if (failed := self._step.failed_window) is not None:
            if snapshot.counts[0] > failed.turns[0].iteration:
                snapshot = self._earlier
            faulty = next((turn for turn in failed.turns if turn.fault), failed.turns[-1])
            progress.go_back(snapshot.counts)
            progress.begin_iter()
            progress.cur_iter = faulty.iteration
            progress.inner_iter += faulty.iteration - snapshot.counts[0]
        progress.go_back(snapshot.counts)
        progress.last_rates = snapshot.last_rates
        state.stream.load_state_dict(snapshot.place)
        for part, saved in snapshot.states:
            part.load_state_dict(saved)
        for name, value, iteration, smooth in [*snapshot.journal]:
            if iteration < snapshot.counts[0]:
                state.metrics.record(name, value, iteration, smooth)
        random_state.restore(snapshot.random, self._backends)

    def _is_finite(self) -> bool:
        arrays, model = self._state.backend.arrays, self._state.model
        with suppress(Exception):  # A framework that has just failed may fail again.
            weights = model.state()
            names = (n for n, p in model.parameters().items() if n in weights and p.is_trainable)
            return all(
                np.isfinite(arrays.to_numpy_briefly(arrays.local(weights[n]))).all() for n in names
            )
        return False


def _detached(state: Any) -> Any:
    """Copy the containers, which a hook may go on to change. Arrays would cost too much."""
    if type(state) is dict and len(state) < _MOST_KEYS_TO_ENTER:
        return {key: _detached(value) for key, value in state.items()}
    return copy.copy(state) if isinstance(state, (dict, list, set, deque)) else state
