"""The pieces of a training step, in the order that every backend follows:

batch, forward, scaled backward, (again while accumulating), unscale, average over the ranks,
`after_backward`, read the losses and the gradient norm, check them, clip, update, zero.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from time import perf_counter
from typing import Any

from neutral_train.backend.contracts import Optimizer, Reading
from neutral_train.data.sharding import cannot_shard_error, is_same_on_all_ranks, may_be_unsharded
from neutral_train.distributed.strategy import BatchResult
from neutral_train.engine.guard import fault_in_losses
from neutral_train.engine.objective import TOTAL_LOSS
from neutral_train.engine.placement import Placement
from neutral_train.engine.state import Phase, RunState
from neutral_train.engine.window import SeenBatch, Window
from neutral_train.errors import UsageError


class TrainStep:
    def __init__(self, state: RunState) -> None:
        self._state = state
        self._placement = self._new_placement()
        self._window = self._new_window()
        self._batch_scope: AbstractContextManager[object] | None = None  # Until its backward pass.
        self._batch: Any = None
        self._entries: dict[Any, Any] = {}  # Of a dict batch, which the user's step may empty.
        self._on_host: Any = None  # That batch as the loader gave it, if it cannot have changed.
        self._low_precision = ExitStack()  # Holds that scope inside `forward_scope`.
        self._is_in_forward_scope = False
        self._can_restore_statistics = self._is_updating = self._has_had_a_scope = False
        self._overridden: Collection[str] = ()
        self.has_ever_run = False
        self._has_had_a_batch = self._has_begun_update = False
        self.failed_batches: list[SeenBatch] = []

    def _new_window(self) -> Window:
        return Window(self._state.progress.accumulate, self._state.batch_weight.is_summed)

    def _new_placement(self) -> Placement:
        state = self._state
        has_targets = state.objective.loss_fn is not None
        return Placement.for_model(state.backend.arrays, state.model, has_targets)

    def start(self, overridden: Collection[str]) -> None:
        """A run begins. `overridden` names the step's methods that are the user's."""
        state = self._state
        self._placement, self._statistics = self._new_placement(), state.model.statistics()
        self._overridden = overridden
        self._may_be_unsplit = may_be_unsharded(state.stream.source, unless_told=True)
        self._clear(state.optimizers)

    def begin_window(self) -> None:
        self._has_had_a_batch = self._has_begun_update = False

    def may_have_changed_weights(self, trusts_own_step: bool) -> bool:
        """Since `begin_window`. The user's `train_one_iter` may have, once it has had a batch."""
        is_unknown = "train_one_iter" in self._overridden and not trusts_own_step
        return self._has_begun_update or (is_unknown and self._has_had_a_batch)

    def run(self, train_one_iter: Callable[[], None]) -> None:
        """Call the Trainer's method, which is made of the pieces below or is wholly manual."""
        state, window, self._batch = self._state, self._window, None
        self._remember_statistics()
        with state.strategy.iteration_scope(self._before_native_step):
            train_one_iter()
        self._close_batch_scope()
        if window.unread:
            raise UsageError(
                "train_one_iter called self.backward() but not self.update(), which unscales and "
                "applies the gradients. Call it each time. To add up batches, pass accumulate."
            )
        if not window.batch_weights:  # The user's own code has made the update.
            self._can_restore_statistics, self._has_begun_update = False, True
            state.strategy.after_manual_step(state.progress.cur_iter)
        if state.progress.ends_window:
            self.end_window()

    def end_window(self) -> None:
        """Gradients still wait if the last iteration made none, or a stream has just ended."""
        if self._window.batch_weights and not self._window.updated:
            self._apply(self._state.optimizers)
        self._window = self._new_window()

    def next_batch(self) -> Any:
        state, started = self._state, perf_counter()
        batch = self.note_batch(self._placement(on_host := state.stream.next_batch()))
        state.seeding.derive_next()
        self._on_host = None if self._overridden else on_host
        state.metrics.record("data_time", perf_counter() - started, state.progress.cur_iter)
        return batch

    def note_batch(self, batch: Any) -> Any:
        """The next backward pass weighs what this batch does."""
        self._batch, self._has_had_a_batch = batch, True
        if self._overridden and self._state.phase is Phase.STEP:
            self._entries = dict(batch) if isinstance(batch, Mapping) else {}
            self._remember_statistics()
        return batch

    @contextmanager
    def forward_scope(self) -> Iterator[None]:
        precision = self._state.objective.precision
        if self._state.phase is not Phase.STEP:
            raise UsageError("forward_scope() is for training: use it only in train_one_iter.")
        is_nested, self._has_had_a_scope = self._is_in_forward_scope, True
        with self._open_batch_scope(), precision.training_scope():
            self._is_in_forward_scope = True
            self._set_low_precision(True)
            try:
                yield
            finally:
                self._is_in_forward_scope = is_nested
                self._set_low_precision(is_nested)

    def _set_low_precision(self, is_on: bool) -> None:
        if (precision := self._state.objective.precision).low_type is not None:
            self._low_precision.close()
            if is_on:
                self._low_precision.enter_context(precision.low_precision_scope())

    def compute_loss(self, batch: Any) -> Any:
        state, iteration = self._state, self._state.progress.cur_iter
        if state.phase is not Phase.STEP:  # Say, in an evaluation.
            return state.objective.in_full_precision(batch)
        if not self._is_in_forward_scope:
            raise UsageError("Call self.compute_loss(batch) inside `with self.forward_scope():`.")
        self.note_batch(batch)
        self._window.batches.append(
            SeenBatch(iteration, batch, state.backend.arrays.random_state())
        )
        self._set_low_precision(False)  # The objective keeps the loss function out of it.
        loss = state.objective(batch)
        while state.strategy.share_new_weights(iteration):
            if not self._window.batch_weights:  # That pass used weights that no longer exist.
                with state.backend.arrays.no_gradients():
                    self._statistics.restore()
            loss = state.objective(batch)
        self._set_low_precision(True)
        return loss

    def backward(self, loss: Any) -> None:
        state, window = self._state, self._window
        self._check_forward_pass()
        self.has_ever_run = True
        with self._open_batch_scope():
            with state.objective.precision.training_scope():
                losses = state.strategy.prepare_backward(state.objective.reduce(loss))
            is_alone = state.progress.accumulate == state.strategy.world_size == 1
            # Before backward, where a rank that has failed would leave the others waiting.
            weights = self._all_weights(1 if is_alone else self._weight(), "the forward pass")
            factor = window.add(state.progress.cur_iter, weights, state.strategy.rank)
            window.has_real_batch |= not state.stream.gave_padding
            if window.unread:  # Or a framework that overwrites gradients would lose the first pass.
                self._hold_gradients()
            state.optimizers[0].backward(losses[TOTAL_LOSS], factor * state.guard.scale)
        self._close_batch_scope()
        window.unread += [(name, loss, bool(factor)) for name, loss in losses.items()]

    def _check_forward_pass(self) -> None:
        state = self._state
        if state.phase is not Phase.STEP:
            raise UsageError("backward() is for training: call it only in train_one_iter.")
        if state.objective.precision.low_type is not None and not self._has_had_a_scope:
            raise UsageError(
                "enable_amp would have no effect. Call the model inside "
                "`with self.forward_scope():`."
            )
        if state.strategy.share_new_weights(state.progress.cur_iter):
            raise UsageError(
                "This forward pass has drawn the model's deferred weights, other ones on each "
                "rank. Call the model once before train(), or use self.compute_loss(batch)."
            )

    def update(self, optimizers: Sequence[Optimizer]) -> None:
        state, window = self._state, self._window
        is_again = not set(window.updated).isdisjoint(optimizers)
        if state.progress.cur_iter not in window.batch_weights or (is_again and not window.unread):
            raise UsageError("self.update() needs the gradients of self.backward(loss) before it.")
        if is_again and state.progress.accumulate > 1:
            raise UsageError("With accumulate, an optimizer takes one self.update() an iteration.")
        if self._is_in_forward_scope:
            raise UsageError("Call self.update() after the block of forward_scope(), not in it.")
        if state.progress.ends_window:
            self._apply(optimizers)
        elif window.unread:
            self._record(Reading(self._hold_gradients(), 0.0, [], []))
            state.guard.check_part(window.fault, state.progress.cur_iter)

    def average_gradients(self) -> None:
        """For a manual step. The pieces do this themselves."""
        strategy = self._state.strategy
        if strategy.world_size == 1 or self._window.unread:
            return
        weights = self._all_weights(self._weight(), "average_gradients()")
        self._has_begun_update = True
        # Before the step, or each rank's weight decay would act on its own first values.
        strategy.share_new_weights(self._state.progress.cur_iter)
        own = weights[strategy.rank]
        strategy.reduce_gradients(own and own * len(weights) / sum(weights))

    def give_up_window(self) -> None:
        """After a failure, undo what the batches since the last update have changed."""
        self._close_batch_scope()
        window, self._window = self._window, self._new_window()
        if self._can_restore_statistics:
            self.failed_batches = window.batches
            self._statistics.restore()
            self._clear(self._state.optimizers)

    def _remember_statistics(self) -> None:
        if not self._can_restore_statistics:
            self._statistics.remember()
            self._can_restore_statistics = True

    def _open_batch_scope(self) -> AbstractContextManager[object]:
        """Return the scope for one piece. That of the batch stays open until its backward."""
        strategy, progress = self._state.strategy, self._state.progress
        if self._batch_scope is None:
            self._remember_statistics()  # Again, after an update in this iteration.
            scope = strategy.batch_scope(progress.ends_window, progress.cur_iter)
            scope.__enter__()
            self._batch_scope = scope
        return strategy.explaining_waits(progress.cur_iter)

    def _close_batch_scope(self) -> None:
        scope, self._batch_scope = self._batch_scope, None
        if scope is not None:
            scope.__exit__(None, None, None)

    def _before_native_step(self) -> None:
        if not self._is_updating:
            self.average_gradients()

    def _weight(self) -> float:
        state = self._state
        if state.stream.gave_padding:
            return 0
        if (batch := self._batch) is None and state.batch_weight.given is None:
            return 1
        if batch is None:
            raise UsageError("batch_weight needs the step's batch: take it from self.next_batch().")
        if isinstance(batch, Mapping) and self._entries.keys() - batch.keys():
            batch = {**self._entries, **batch}
        return state.batch_weight(batch, state.objective.num_values, self._on_host)

    def _all_weights(self, own: float, place: str) -> list[float]:
        strategy, iteration = self._state.strategy, self._state.progress.cur_iter
        weights = strategy.all_gather(own, f"{place} of iteration {iteration}")
        must_compare, self._may_be_unsplit = self._may_be_unsplit and all(weights), False
        if must_compare and is_same_on_all_ranks(self._batch, strategy.communicator, "training"):
            raise cannot_shard_error("Every rank got the same batch")
        return weights

    def _hold_gradients(self) -> list[float]:
        for optimizer in self._state.optimizers:
            values = optimizer.hold_gradients(self._window.unread_arrays())
        return values

    def _apply(self, optimizers: Sequence[Optimizer]) -> None:
        state, window, iteration = self._state, self._window, self._state.progress.cur_iter
        with state.strategy.explaining_waits(iteration):
            for optimizer in optimizers:
                optimizer.settle_gradients(window.correction / state.guard.scale)
            state.strategy.reduce_gradients()
            state.hooks.call("after_backward")
            reading = self._record(self._read(optimizers))
            if not window.has_labels:
                state.guard.skip_empty(iteration)
            is_allowed = window.has_labels and state.guard.allows(window.fault, reading, iteration)
            if is_allowed:
                self._clip_and_step(optimizers, reading.norm)
            else:
                state.metrics.record("skipped_updates", state.guard.num_skipped, iteration, False)
            if self._can_restore_statistics and not (is_allowed and window.has_real_batch):
                self._statistics.restore()  # Padding, seen again and again, would skew them.
            if state.guard.loss_scale is not None:
                state.metrics.record("loss_scale", state.guard.scale, iteration, False)
            self._clear(optimizers)
            window.updated, window.fault = [*window.updated, *optimizers], None
            state.strategy.share_statistics()

    def _read(self, optimizers: Sequence[Optimizer]) -> Reading:
        """The step's only transfer to the host. It also bounds a framework's queue of work."""
        arrays, watched = self._window.unread_arrays(), self._statistics.watched()
        is_clipping = self._state.clip_grad_norm > 0
        first = optimizers[0].read(arrays, watched, is_clipping)
        for optimizer in optimizers[1:]:
            other = optimizer.read(arrays, {}, is_clipping)
            bad = first.bad_gradients + other.bad_gradients
            first = first._replace(norm=math.hypot(first.norm, other.norm), bad_gradients=bad)
        return first

    def _clip_and_step(self, optimizers: Sequence[Optimizer], norm: float) -> None:
        state = self._state
        if state.clip_grad_norm:
            state.metrics.record("grad_norm", norm, state.progress.cur_iter)
        self._is_updating = True
        try:
            for optimizer in optimizers:
                if state.clip_grad_norm:
                    optimizer.clip_by_norm(state.clip_grad_norm, norm)
                if state.clip_grad_value:
                    optimizer.clip_by_value(state.clip_grad_value)
                self._has_begun_update = True
                optimizer.step()
        finally:
            self._is_updating = False

    def _record(self, reading: Reading) -> Reading:
        """Log the losses that have been read, and return the reading to judge the update by."""
        state, window, iteration = self._state, self._window, self._state.progress.cur_iter
        losses, weights = window.take_losses(reading.values), window.rank_weights
        own = BatchResult(losses, fault_in_losses(losses), reading)
        if own.fault and state.strategy.world_size == 1 and not self._weight():
            window.batch_weights[iteration] = weights[0] = 0  # It is a mean over no labels.
        losses, fault, reading = state.strategy.reduce_losses(own, weights, iteration)
        if any(weights) and fault:  # Not logged: it would spoil every average.
            window.fault = window.fault or fault
        elif any(weights):
            factor = sum(weights) if state.batch_weight.is_summed else 1
            for name, value in losses.items():
                state.metrics.record(name, value * factor, iteration)
                state.metrics.loss_names[name] = None
        return reading

    def _clear(self, optimizers: Sequence[Optimizer]) -> None:
        for optimizer in optimizers:
            optimizer.zero_gradients()
        self._can_restore_statistics = False
