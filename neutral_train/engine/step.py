"""The pieces of a training step: batch, forward and backward. engine/update.py does the rest."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from neutral_train.backend.contracts import Optimizer
from neutral_train.data.sharding import cannot_shard_error, is_same_on_all_ranks, may_be_unsharded
from neutral_train.engine.feeder import Feeder
from neutral_train.engine.objective import TOTAL_LOSS
from neutral_train.engine.state import Phase, RunState
from neutral_train.engine.update import Updater
from neutral_train.engine.window import SeenBatch, Turn, Window
from neutral_train.errors import UsageError


class TrainStep:
    def __init__(self, state: RunState) -> None:
        self._state, self._updater = state, Updater(state)
        self._feeder = Feeder(state, is_own_step=True)
        self._num_apart = 1  # See `Window`.
        self._window = self._new_window()
        self._batch_scope: AbstractContextManager[object] | None = None  # Until its backward pass.
        self._batch: Any = None
        self._entries: dict[Any, Any] = {}  # Of a dict batch, which the user's step may empty.
        self._on_host: Any = None  # That batch as the loader gave it, if it cannot have changed.
        self._low_precision = ExitStack()  # Holds that scope inside `forward_scope`.
        self._is_in_forward_scope = self._has_had_a_scope = self._has_had_a_batch = False
        self._overridden: Collection[str] = ()
        self._takes_turns = False  # The user's step may update each optimizer by itself.
        self._is_last_batch = True  # Of its update.
        self._known_weights: list[float] | None = None  # Of the passes that a closure repeats.
        self.has_ever_run = False
        self.failed_batches: list[SeenBatch] = []

    def _new_window(self) -> Window:
        state = self._state
        return Window(state.progress.accumulate, state.batch_weight.is_summed, self._num_apart)

    def start(self, overridden: Collection[str]) -> None:
        """A run begins. `overridden` names the step's methods that are the user's."""
        state = self._state
        self._feeder, self._overridden = Feeder(state, bool(overridden)), overridden
        is_own = "train_one_iter" in overridden or "update" in overridden
        self._takes_turns = is_own and len(state.optimizers) > 1
        self._may_be_unsplit = may_be_unsharded(state.stream.source, unless_told=True)
        self.is_own = bool(overridden)
        is_apart = state.strategy.weighs_late and not self.is_own
        self._num_apart = state.strategy.world_size if is_apart else 1
        self._window = self._new_window()
        self._updater.start(self.is_own)

    @property
    def may_read_late(self) -> bool:
        return self._updater.may_read_late

    @property
    def may_run_ahead(self) -> bool:
        """Whether it does anything otherwise in an iteration that nobody watches."""
        return self.may_read_late or self._feeder.sends_ahead

    def catch_up(self) -> None:
        """Learn the outcome of an update that was left to the device. That may raise."""
        self._updater.catch_up()

    def read_late_metrics(self) -> None:
        """For code that reads a metric where no hook has said that it would."""
        self._updater.read_late()
        self._updater.tally.take_earlier(self._window)

    def begin_window(self) -> None:
        self._has_had_a_batch = self._updater.has_changed_weights = False

    @property
    def has_changed_weights(self) -> bool:
        """Since `begin_window`."""
        return self._updater.has_changed_weights

    def may_have_changed_weights(self, trusts_own_step: bool) -> bool:
        """The user's `train_one_iter` may have, once it has had a batch."""
        is_unknown = "train_one_iter" in self._overridden and not trusts_own_step
        return self.has_changed_weights or (is_unknown and self._has_had_a_batch)

    def run(self, train_one_iter: Callable[[], None]) -> None:
        """Call the Trainer's method, which is made of the pieces below or is wholly manual."""
        state, window, updater = self._state, self._window, self._updater
        self._batch, self._is_last_batch = None, state.progress.ends_window
        updater.remember_statistics()
        if self.is_own:
            with state.strategy.iteration_scope(self._before_native_step):
                train_one_iter()
        else:
            train_one_iter()
        self._close_batch_scope()
        if window.is_turn_open:
            raise UsageError(
                "train_one_iter called self.backward() but not self.update(), which unscales and "
                "applies the gradients. Call it each time. To add up batches, pass accumulate."
            )
        if window.turn is None:  # The user's own code has made the update.
            updater.can_restore_statistics, updater.has_changed_weights = False, True
            state.strategy.after_manual_step(state.progress.cur_iter)
        updater.tally.log_total_loss()
        if state.progress.ends_window:
            self.end_window()

    def end_window(self) -> None:
        """Gradients still wait if the last iteration made none, or a stream has just ended."""
        state, window = self._state, self._window
        if window.turn is not None:
            if self._takes_turns:
                self._drop_untaken_gradients()
            for together in window.together if window.waiting else ():
                if optimizers := [each for each in together if each in window.waiting]:
                    self._updater.apply(window, optimizers, self._run_closures)
            if not window.is_unread:
                state.guard.end_window()
            elif state.is_watched:
                self._updater.catch_up()
            if state.guard.loss_scale is not None:
                state.metrics.record(
                    "loss_scale", state.guard.scale, state.progress.cur_iter, False
                )
        self._window = self._new_window()

    def next_batch(self) -> Any:
        on_host, batch = self._feeder.next_batch()
        may_change = self._overridden or self._state.objective.step_fn is not None
        self._on_host = None if may_change else on_host
        return self.note_batch(batch)

    def note_batch(self, batch: Any) -> Any:
        """The next backward pass weighs what this batch does."""
        self._batch, self._has_had_a_batch = batch, True
        if self._overridden and self._state.phase is Phase.STEP:
            self._entries = dict(batch) if isinstance(batch, Mapping) else {}
            self._updater.remember_statistics()
        return batch

    @contextmanager
    def forward_scope(self) -> Iterator[None]:
        backend, precision = self._state.backend, self._state.objective.precision
        if self._state.phase is not Phase.STEP:
            raise UsageError("forward_scope() is for training: use it only in train_one_iter.")
        is_nested, self._has_had_a_scope = self._is_in_forward_scope, True
        with self._open_batch_scope(), backend.profiled("forward"), precision.training_scope():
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
            if self._window.turn is None:  # That pass used weights that no longer exist.
                with state.backend.arrays.no_gradients():
                    self._updater.statistics.restore()
            loss = state.objective(batch)
        self._set_low_precision(True)
        return loss

    def backward(self, loss: Any) -> None:
        state, window = self._state, self._window
        self._check_forward_pass()
        self.has_ever_run = True
        with self._open_batch_scope(), state.backend.profiled("backward"):
            with state.objective.precision.training_scope():
                losses = state.strategy.prepare_backward(state.objective.reduce(loss))
            turn, factor = self._count_pass()
            turn.unread += [(name, loss, bool(factor)) for name, loss in losses.items()]
            if state.strategy.world_size > 1 and self._is_last_batch and not self._takes_turns:
                self._start_reducing()
            state.optimizers[0].backward(losses[TOTAL_LOSS], factor * state.guard.scale)
            if window.num_apart < state.strategy.world_size:
                state.strategy.finish_backward()
        self._close_batch_scope()

    def _count_pass(self) -> tuple[Turn, float]:
        """Return a backward pass's turn, and the factor on its loss."""
        state, window = self._state, self._window
        is_alone, rank = state.progress.accumulate == state.strategy.world_size == 1, 0
        weights = [1 if is_alone else self._weight(self._batch)]
        if window.num_apart < state.strategy.world_size:
            # Before backward, where a rank that has failed would leave the others waiting.
            weights, rank = self._all_weights(weights[0], "the forward pass"), state.strategy.rank
        if window.turn is not None and window.turn.taken_by and self._takes_turns:
            self._drop_untaken_gradients()
        turn, factor = window.add(state.progress.cur_iter, weights, rank)
        if is_alone:
            turn.is_empty = partial(self._is_empty, self._batch)
        window.has_real_batch |= not state.stream.gave_padding
        if turn.unread:  # Or a framework that overwrites gradients would lose the first pass.
            self._updater.hold_gradients([])
        return turn, factor

    def _start_reducing(self) -> None:
        state, window = self._state, self._window
        if window.num_apart == 1:
            state.strategy.start_reducing(1)
        elif state.strategy.overlaps:
            self._updater.tally.announce(window)
            state.strategy.start_reducing(window.correction(window.turns) / state.guard.scale)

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

    def update(self, optimizers: Sequence[Optimizer], closure: Callable[[], object] | None) -> None:
        state, window, turn = self._state, self._window, self._window.turn
        if self._updater.is_stepping:
            raise UsageError("A closure ends with self.backward(loss): leave self.update() out.")
        is_new = turn is not None and turn.iteration == state.progress.cur_iter
        if turn is None or not is_new or any(each in turn.taken_by for each in optimizers):
            raise UsageError("self.update() needs the gradients of self.backward(loss) before it.")
        if self._is_in_forward_scope:
            raise UsageError("Call self.update() after the block of forward_scope(), not in it.")
        if state.progress.accumulate > 1:
            window.refuse_second_update(optimizers, turn.iteration)
        turn.closure = closure or turn.closure
        window.take(turn, optimizers)
        if self._feeder.sends_ahead and not any(each.takes_closure for each in optimizers):
            self._on_host = None  # The loader may fill the same arrays again.
            self._feeder.send_next()
        with state.backend.profiled("update"):
            if state.progress.ends_window:
                if self._may_be_unsplit and window.num_apart > 1:
                    self._updater.tally.announce(window)
                    self._refuse_unsplit_data(turn.rank_weights)
                self._updater.apply(window, optimizers, self._run_closures)
                return
            self._updater.hold(window)
            state.guard.check_part(turn.fault, turn.iteration)
            for optimizer in optimizers if self._takes_turns else ():
                optimizer.add_gradients(window.set_aside.get(optimizer, {}))
                window.set_aside[optimizer] = optimizer.take_gradients()

    def _drop_untaken_gradients(self) -> None:
        """A generator's loss also reaches the critic, which must not learn from it."""
        for optimizer in self._state.optimizers:
            optimizer.zero_gradients()

    def _run_closures(self, optimizer: Optimizer, turns: list[Turn]) -> Window:
        kept, self._window = self._window, (window := self._new_window())
        optimizer.zero_gradients()
        try:
            for turn in turns:
                if turn.closure is None:
                    raise UsageError(
                        f"{optimizer.kind} evaluates the loss again within its step. Put your "
                        "forward pass and self.backward(loss) in a function, call it, and pass it "
                        "on: self.update(closure=function)."
                    )
                self._known_weights, self._is_last_batch = [*turn.own_weights], turn is turns[-1]
                turn.closure()
                if window.turn is None or window.turn.taken_by:
                    raise UsageError("A closure must call self.backward(loss).")
                window.take(window.turn, [optimizer])
                if turn is not turns[-1]:
                    self._updater.hold(window, is_logged=False)
        finally:
            self._window, self._known_weights, self._is_last_batch = kept, None, True
        return window

    def average_gradients(self) -> None:
        """For a manual step. The pieces do this themselves."""
        strategy = self._state.strategy
        if strategy.world_size == 1 or self._window.is_turn_open:
            return
        weights = self._all_weights(self._weight(self._batch), "average_gradients()")
        if strategy.is_sharded and len(set(weights)) > 1:
            raise UsageError(
                f"The ranks' batches weigh {weights}, but FSDP has averaged their gradients as "
                "equals. Call self.backward(loss) and self.update() in your train_one_iter."
            )
        self._updater.has_changed_weights = True
        # Before the step, or each rank's weight decay would act on its own first values.
        strategy.share_new_weights(self._state.progress.cur_iter)
        own = weights[strategy.rank]
        strategy.reduce_gradients(own and own * len(weights) / sum(weights))

    def give_up_window(self) -> None:
        """After a failure, undo what the batches since the last update have changed."""
        self._close_batch_scope()
        window, self._window = self._window, self._new_window()
        self._state.guard.forget_window()
        if self._updater.can_restore_statistics:
            self.failed_batches = window.batches
            self._updater.statistics.restore()
            self._updater.clear(self._state.optimizers)
        if self.failed_window is not None:
            self.failed_batches = self.failed_window.batches

    @property
    def failed_window(self) -> Window | None:
        """That of a bad update which the device has refused, and the run has gone past."""
        return self._updater.failed_window

    def _open_batch_scope(self) -> AbstractContextManager[object]:
        """Return the scope for one piece. That of the batch stays open until its backward."""
        strategy, iteration = self._state.strategy, self._state.progress.cur_iter
        if self._batch_scope is None:
            self._updater.remember_statistics()  # Again, after an update in this iteration.
            # In turns, which gradients to reduce is not known before `update` names the optimizer.
            scope = strategy.batch_scope(self._is_last_batch and not self._takes_turns, iteration)
            scope.__enter__()
            self._batch_scope = scope
        return strategy.explaining_waits(iteration)

    def _close_batch_scope(self) -> None:
        scope, self._batch_scope = self._batch_scope, None
        if scope is not None:
            scope.__exit__(None, None, None)

    def _before_native_step(self) -> None:
        if not self._updater.is_stepping:
            self.average_gradients()

    def _is_empty(self, batch: Any) -> bool:
        return not self._weight(batch)

    def _weight(self, batch: Any) -> float:
        state = self._state
        if self._known_weights:
            return self._known_weights.pop(0)
        if state.stream.gave_padding:
            return 0
        if batch is None and state.batch_weight.given is None:
            return 1
        if batch is None:
            raise UsageError("batch_weight needs the step's batch: take it from self.next_batch().")
        on_host = self._on_host if batch is self._batch else None
        if isinstance(batch, Mapping) and self._entries.keys() - batch.keys():
            batch = {**self._entries, **batch}
        return state.batch_weight(batch, state.objective.num_values, on_host)

    def _all_weights(self, own: float, place: str) -> list[float]:
        self._refuse_unsplit_data(weights := self._updater.tally.meet(own, place))
        return weights

    def _refuse_unsplit_data(self, weights: Sequence[float]) -> None:
        must_compare, self._may_be_unsplit = self._may_be_unsplit and all(weights), False
        ranks = self._state.strategy.communicator
        if must_compare and is_same_on_all_ranks(self._batch, ranks, "training"):
            raise cannot_shard_error("Every rank got the same batch")
