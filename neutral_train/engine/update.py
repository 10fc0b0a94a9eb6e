"""From a window's gradients to new weights, in the order that every backend follows:

unscale, average over the ranks, `after_backward`, read the losses and the gradient norm, check
them, clip, step, zero.

Where the device can make that check itself, the host does not wait for it. It reads the outcome
before the next update, or as soon as somebody watches.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from neutral_train.backend.contracts import Array, Optimizer, Reading
from neutral_train.engine.guard import Fault, find_fault
from neutral_train.engine.objective import TOTAL_LOSS
from neutral_train.engine.optimizer_setup import metric_name
from neutral_train.engine.state import RunState
from neutral_train.engine.tally import Tally
from neutral_train.engine.window import Turn, Window
from neutral_train.errors import UsageError

# Runs the closures of an optimizer's turns, and returns the window that holds their gradients.
RunClosures = Callable[[Optimizer, list[Turn]], Window]


class _BadEvaluation(Exception):
    """Leaves the step of an optimizer whose closure has met a value that is not finite."""


@dataclass
class _Unread:
    """An update that the device has been left to decide on."""

    window: Window
    wait: Callable[[], Reading]
    reading: Reading | None = None


class Updater:
    def __init__(self, state: RunState) -> None:
        self._state = state
        self.can_restore_statistics = self.is_stepping = self.has_changed_weights = False

    def start(self, is_own_step: bool) -> None:
        state = self._state
        self.statistics, self.tally = state.model.statistics(), Tally(state)
        self._unread: _Unread | None = None
        self.failed_window: Window | None = None  # Of a bad update that was found late.
        # float16 needs the outcome for its next loss scale.
        is_plain = len(state.optimizers) == 1 and state.guard.loss_scale is None and not is_own_step
        first, is_alone = state.optimizers[0], state.strategy.world_size == 1
        can_go_on = first.skips_on_device or (is_alone and not state.guard.skips)
        self.may_read_late = is_plain and can_go_on and first.may_step_unread()
        self.clear(state.optimizers)

    def remember_statistics(self) -> None:
        if not self.can_restore_statistics:
            self.statistics.remember()
            self.can_restore_statistics = True

    def clear(self, optimizers: Sequence[Optimizer]) -> None:
        for optimizer in optimizers:
            optimizer.zero_gradients()
        self.can_restore_statistics = False

    def hold(self, window: Window, is_logged: bool = True) -> None:
        """Keep the gradients for the next batches to add to. Read the losses if they are wanted."""
        state, turns = self._state, window.unread()
        if not turns:
            return
        if not state.is_watched:
            self.hold_gradients([])
            return
        self.catch_up()
        self.tally.take(
            window, Reading(self.hold_gradients(_arrays(turns)), 0.0, [], []), is_logged
        )

    def hold_gradients(self, scalars: Sequence[Array]) -> list[float]:
        first, *others = self._state.optimizers
        for optimizer in others:
            optimizer.hold_gradients([])
        return first.hold_gradients(scalars)

    def apply(self, window: Window, optimizers: Sequence[Optimizer], again: RunClosures) -> None:
        state = self._state
        with state.strategy.explaining_waits(state.progress.cur_iter):
            scalars = self._finish_gradients(window, optimizers)
            if not (self.may_read_late and self._step_unread(window, scalars)):
                self._step_if_good(window, optimizers, scalars, again)
            if not window.rank_losses:
                state.strategy.share_statistics()
            self.clear(optimizers)
            for optimizer in optimizers:
                del window.waiting[optimizer]

    def _finish_gradients(self, window: Window, optimizers: Sequence[Optimizer]) -> list[Array]:
        """Make them final, and return the losses to read with them."""
        state, strategy, is_apart = self._state, self._state.strategy, window.num_apart > 1
        if is_apart:
            self.tally.announce(window)
        for optimizer in optimizers:
            if optimizer in window.set_aside:
                optimizer.add_gradients(window.set_aside.pop(optimizer))
            factor = window.correction(window.waiting[optimizer]) / state.guard.scale
            optimizer.settle_gradients(1 if is_apart else factor)
        rows = []
        if window.rank_losses:
            if self.can_restore_statistics and not window.has_real_batch:
                self.statistics.restore()
            rows = [strategy.reduce_with_losses(factor, self.tally.to_send(window))]
        elif strategy.world_size > 1:
            others = [each for each in state.optimizers if each not in optimizers]
            strategy.reduce_gradients(factor if is_apart else 1, others)
        if self._unread is not None:
            self.catch_up()
        state.hooks.call("after_backward")
        return rows or _arrays(window.unread())

    def _step_if_good(
        self,
        window: Window,
        optimizers: Sequence[Optimizer],
        scalars: Sequence[Array],
        again: RunClosures,
    ) -> None:
        state, iteration = self._state, self._state.progress.cur_iter
        norm, fault = self._measure(window, optimizers, scalars)
        if fault is None:
            if state.clip_grad_norm or state.clip_grad_value:
                self._log_norm(optimizers[0], norm, iteration)
                self._clip(optimizers, norm)
            fault = self._step(window, optimizers, again)
        if fault is not None:
            self._reject(
                fault, iteration, window if fault.iteration not in (None, iteration) else None
            )
        # Padding, seen again and again, would skew them.
        is_padding = not (window.has_real_batch or window.rank_losses)
        if self.can_restore_statistics and (fault is not None or is_padding):
            self.statistics.restore()

    def _step_unread(self, window: Window, scalars: Sequence[Array]) -> bool:
        """Leave the update to the device, if all that decides it is there."""
        state, turns = self._state, window.turns
        if any(turn.fault for turn in turns) or not any(turn.weight for turn in turns):
            return False
        if not state.optimizers[0].skips_on_device:
            is_empty = turns[-1].is_empty  # Such a batch is skipped, whatever the guard's policy.
            if state.is_watched or (is_empty is not None and is_empty()):
                return False
        if window.rank_losses:
            checked = [scalars[0][:, 0]]
        elif state.strategy.world_size == 1:
            entries = (each for turn in turns for each in turn.unread)
            checked = [loss for name, loss, counts in entries if counts and name == TOTAL_LOSS]
        else:
            return False
        limits = state.clip_grad_norm, state.clip_grad_value
        had_changed, self.has_changed_weights = self.has_changed_weights, True
        wait = state.optimizers[0].step_unread(scalars, checked, self.statistics, *limits)
        if wait is None:
            self.has_changed_weights = had_changed
            return False
        self._unread, window.is_unread = _Unread(window, wait), True
        return True

    def read_late(self) -> None:
        """Log the metrics of an update that was left to the device."""
        if (unread := self._unread) is not None and unread.reading is None:
            with self._state.strategy.explaining_waits(unread.window.turns[-1].iteration):
                unread.reading = self.tally.take(unread.window, unread.wait())
            if find_fault(unread.window.turns, unread.reading) is None:
                iteration = unread.window.turns[-1].iteration
                self._log_norm(self._state.optimizers[0], unread.reading.norm, iteration)
            self.tally.log_total_loss()

    def catch_up(self) -> None:
        """Also count it as skipped, or raise, if the device has refused it."""
        self.read_late()
        unread, self._unread = self._unread, None
        if unread is None or unread.reading is None:
            return
        state, turns = self._state, unread.window.turns
        if (fault := find_fault(turns, unread.reading)) is not None:
            if turns[-1].iteration == state.progress.cur_iter:
                self.has_changed_weights = False
            self._reject(fault, turns[-1].iteration, unread.window)
        state.guard.end_window()

    def _reject(self, fault: Fault, iteration: int, found_late: Window | None) -> None:
        state, self.failed_window = self._state, found_late
        state.guard.reject(fault, iteration)
        self.failed_window = None  # It was only skipped.
        state.metrics.record("skipped_updates", state.guard.num_skipped, iteration, False)

    def _log_norm(self, optimizer: Optimizer, norm: float, iteration: int) -> None:
        if (state := self._state).clip_grad_norm:
            name = metric_name("grad_norm", state.optimizers.index(optimizer))
            state.metrics.record(name, norm, iteration)

    def _measure(
        self,
        window: Window,
        optimizers: Sequence[Optimizer],
        scalars: Sequence[Array],
        is_logged: bool = True,
    ) -> tuple[float, Fault | None]:
        """Return the gradients' norm, and any reason not to apply them.

        This is the step's only transfer to the host. It also bounds a framework's queue of work.
        """
        is_clipping, turns = self._state.clip_grad_norm > 0, window.waiting[optimizers[0]]
        reading = optimizers[0].read(scalars, self.statistics.watched(), is_clipping)
        for optimizer in optimizers[1:]:
            other, turns = optimizer.read([], {}, is_clipping), turns + window.waiting[optimizer]
            bad = reading.bad_gradients + other.bad_gradients
            reading = reading._replace(norm=math.hypot(reading.norm, other.norm), bad_gradients=bad)
        reading = self.tally.take(window, reading, is_logged)
        return reading.norm, find_fault(turns, reading)

    def _clip(self, optimizers: Sequence[Optimizer], norm: float) -> None:
        state = self._state
        for optimizer in optimizers:
            if state.clip_grad_norm:
                optimizer.clip_by_norm(state.clip_grad_norm, norm)
            if state.clip_grad_value:
                optimizer.clip_by_value(state.clip_grad_value)

    def _step(
        self, window: Window, optimizers: Sequence[Optimizer], again: RunClosures
    ) -> Fault | None:
        def evaluate() -> float:
            if len(optimizers) > 1:
                raise UsageError(
                    f"{optimizer.kind} evaluates the loss again within its step, so it cannot "
                    "share an update with another optimizer. Give each a turn in a train_one_iter "
                    "of your own, with self.update(optimizer, closure)."
                )
            repeated = again(optimizer, window.waiting[optimizer])
            scalars = self._finish_gradients(repeated, optimizers)
            norm, fault = self._measure(repeated, optimizers, scalars, is_logged=False)
            if fault is not None:
                raise _BadEvaluation(fault)
            self._clip(optimizers, norm)
            return repeated.loss(optimizer)

        had_changed, self.has_changed_weights = self.has_changed_weights, True
        self.is_stepping = True
        try:
            for optimizer in optimizers:
                if optimizer.takes_closure:
                    optimizer.step_with_closure(window.loss(optimizer), evaluate)
                else:
                    optimizer.step()
        except _BadEvaluation as bad:  # The optimizer has put its weights and state back.
            self.has_changed_weights = had_changed
            fault: Fault = bad.args[0]
            return fault
        finally:
            self.is_stepping = False
        return None


def _arrays(turns: Sequence[Turn]) -> list[Array]:
    return [array for turn in turns for array in turn.unread_arrays()]
