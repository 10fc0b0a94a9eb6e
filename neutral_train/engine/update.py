"""From a window's gradients to new weights, in the order that every backend follows:

unscale, average over the ranks, `after_backward`, read the losses and the gradient norm, check
them, clip, step, zero.
"""

import math
from collections.abc import Callable, Sequence

from neutral_train.backend.contracts import Optimizer, Reading
from neutral_train.distributed.strategy import BatchResult
from neutral_train.engine.guard import Fault, fault_in_losses, find_fault
from neutral_train.engine.objective import TOTAL_LOSS
from neutral_train.engine.optimizer_setup import metric_name
from neutral_train.engine.state import RunState
from neutral_train.engine.window import Turn, Window
from neutral_train.errors import UsageError

# Runs the closures of an optimizer's turns, and returns the window that holds their gradients.
RunClosures = Callable[[Optimizer, list[Turn]], Window]


class _BadEvaluation(Exception):
    """Leaves the step of an optimizer whose closure has met a value that is not finite."""


class Updater:
    def __init__(self, state: RunState) -> None:
        self._state = state
        self.can_restore_statistics = self.is_stepping = self.has_changed_weights = False
        self._total_loss: float | None = None  # Of this iteration's turns.

    def start(self) -> None:
        self.statistics, self._total_loss = self._state.model.statistics(), None
        self.clear(self._state.optimizers)

    def remember_statistics(self) -> None:
        if not self.can_restore_statistics:
            self.statistics.remember()
            self.can_restore_statistics = True

    def clear(self, optimizers: Sequence[Optimizer]) -> None:
        for optimizer in optimizers:
            optimizer.zero_gradients()
        self.can_restore_statistics = False

    def hold_gradients(self, turn: Turn) -> list[float]:
        first, *others = self._state.optimizers
        for optimizer in others:
            optimizer.hold_gradients([])
        return first.hold_gradients(turn.unread_arrays())

    def hold(self, turn: Turn, is_logged: bool = True) -> None:
        """Read a turn's losses, and keep its gradients for the next batches to add to."""
        if turn.unread:
            self._read_losses(turn, Reading(self.hold_gradients(turn), 0.0, [], []), is_logged)

    def apply(self, window: Window, optimizers: Sequence[Optimizer], again: RunClosures) -> None:
        state, iteration = self._state, self._state.progress.cur_iter
        with state.strategy.explaining_waits(iteration):
            norm, fault = self._measure(window, optimizers)
            if fault is None:
                if state.clip_grad_norm:
                    name = metric_name("grad_norm", state.optimizers.index(optimizers[0]))
                    state.metrics.record(name, norm, iteration)
                self._clip(optimizers, norm)
                fault = self._step(window, optimizers, again)
            if fault is not None:
                state.guard.reject(fault, iteration)
                state.metrics.record("skipped_updates", state.guard.num_skipped, iteration, False)
            if self.can_restore_statistics and (fault is not None or not window.has_real_batch):
                self.statistics.restore()  # Padding, seen again and again, would skew them.
            self.clear(optimizers)
            for optimizer in optimizers:
                del window.waiting[optimizer]
            state.strategy.share_statistics()

    def log_total_loss(self) -> None:
        """An iteration has one, however many turns it has had."""
        if self._total_loss is not None:
            state = self._state
            state.metrics.record(TOTAL_LOSS, self._total_loss, state.progress.cur_iter)
            self._total_loss = None

    def _measure(
        self, window: Window, optimizers: Sequence[Optimizer], is_logged: bool = True
    ) -> tuple[float, Fault | None]:
        """Make the gradients final. Return their norm, and any reason not to apply them."""
        state, turn = self._state, window.turn
        assert turn is not None
        for optimizer in optimizers:
            if optimizer in window.set_aside:
                optimizer.add_gradients(window.set_aside.pop(optimizer))
            optimizer.settle_gradients(window.correction(optimizer) / state.guard.scale)
        state.strategy.reduce_gradients(
            without=[o for o in state.optimizers if o not in optimizers]
        )
        state.hooks.call("after_backward")
        reading = self._read_losses(turn, self._read(turn, optimizers), is_logged)
        turns = [turn for optimizer in optimizers for turn in window.waiting[optimizer]]
        return reading.norm, find_fault(turns, reading)

    def _read(self, turn: Turn, optimizers: Sequence[Optimizer]) -> Reading:
        """The step's only transfer to the host. It also bounds a framework's queue of work."""
        is_clipping = self._state.clip_grad_norm > 0
        first = optimizers[0].read(turn.unread_arrays(), self.statistics.watched(), is_clipping)
        for optimizer in optimizers[1:]:
            other = optimizer.read([], {}, is_clipping)
            bad = first.bad_gradients + other.bad_gradients
            first = first._replace(norm=math.hypot(first.norm, other.norm), bad_gradients=bad)
        return first

    def _read_losses(self, turn: Turn, reading: Reading, is_logged: bool) -> Reading:
        """Log the losses that have been read, and return the reading to judge the update by."""
        state, iteration = self._state, self._state.progress.cur_iter
        losses, weights = turn.take_losses(reading.values), turn.rank_weights
        own = BatchResult(losses, fault_in_losses(losses), reading)
        if own.fault and turn.is_empty is not None and turn.is_empty():
            turn.weight = weights[0] = 0  # It is a mean over no labels.
        losses, fault, reading = state.strategy.reduce_losses(own, weights, iteration)
        if any(weights) and fault:  # Not logged: it would spoil every average.
            turn.fault = fault
        elif any(weights) and losses:
            factor = sum(weights) if state.batch_weight.is_summed else 1
            turn.loss = losses[TOTAL_LOSS] * factor
            for name, value in losses.items() if is_logged else ():
                state.metrics.loss_names[name] = None
                if name == TOTAL_LOSS:
                    self._total_loss = (self._total_loss or 0) + turn.loss
                else:
                    state.metrics.record(name, value * factor, iteration)
        return reading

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
            norm, fault = self._measure(repeated, optimizers, is_logged=False)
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
