"""The training loop, for any number of ranks. It counts, and calls the hooks and the step.

- Counters count completed work and only the loop advances them, so any step can be resumed.
- A run stops, and a periodic checkpoint is written, only between updates, after every hook.
- The ranks vote once an iteration, in `DataParallel.vote` (distributed/data_parallel.py).
  Whatever one of them has asked for, all do.
"""

import logging
from collections.abc import Callable, Collection
from time import monotonic, perf_counter

from neutral_train.backend.patching import attribute
from neutral_train.distributed.strategy import Vote
from neutral_train.engine.hook_list import AFTER_THE_STEP
from neutral_train.engine.optimizer_setup import named_rates
from neutral_train.engine.recovery import Recovery
from neutral_train.engine.saving import Saver
from neutral_train.engine.signals import StopSignals
from neutral_train.engine.state import Phase, RunState
from neutral_train.engine.step import TrainStep

_log = logging.getLogger("neutral_train")


class Loop:
    def __init__(
        self, state: RunState, step: TrainStep, saver: Saver, signals: StopSignals
    ) -> None:
        self._state, self._step, self._saver, self._signals = state, step, saver, signals
        self._recovery = Recovery(state, step, saver, signals)
        self._is_stopping = False  # As the ranks have agreed.

    def run(self, train_one_iter: Callable[[], None], deadline: float) -> None:
        with attribute(self._state.stream, "on_restart", self._on_stream_restart):
            self._run(train_one_iter, deadline)

    def _run(self, train_one_iter: Callable[[], None], deadline: float) -> None:
        state, progress, hooks = self._state, self._state.progress, self._state.hooks
        self.vote("the first iteration")
        try:
            if (cursor := progress.unfinished) is not None:
                state.phase, progress.unfinished = Phase.AFTER_UPDATE, None
                self._end_iteration(cursor["stage"], cursor["hooks_done"])
            while not (progress.is_finished or (self._is_stopping and progress.ends_window)):
                if not progress.num_iters_in_window:
                    self._recovery.remember()
                state.phase = Phase.BEFORE_UPDATE
                progress.begin_iter()
                state.seeding.begin_iter(progress.cur_iter)
                if progress.by_epoch and progress.inner_iter == 0:
                    hooks.call("before_epoch")
                hooks.call("before_iter")
                has_updated = self._train(train_one_iter)
                if monotonic() >= deadline and not (state.stop_requested or progress.is_finished):
                    _log.info("max_time is up. %s", state.how_to_continue)
                    state.stop_requested = True
                self._end_iteration("after_update" if has_updated else "after_iter")
        except BaseException as error:
            if not self._recovery.save_last_update(error):
                raise
            _log.warning("The stop did not wait: %s. The run stands at its last update.", error)
            return
        self.vote("the end of the last iteration")
        self._saver.gather()  # Rank 0 may save by itself later.
        self._save_if_due()  # A stop may have come since, or an earlier save have failed.
        if not self._is_stopping:
            state.stream.raise_failure_ahead()

    def _train(self, train_one_iter: Callable[[], None]) -> bool:
        """Run the step and count it. Return whether it has changed the weights."""
        state, progress = self._state, self._state.progress
        state.phase, started = Phase.STEP, perf_counter()
        self._step.run(train_one_iter)
        state.seeding.end_step()
        self._look_for_end_of_pass()
        for name, rate in named_rates(state.optimizers):
            state.metrics.record(name, rate, progress.cur_iter, smooth=False)
        state.metrics.record("iter_time", perf_counter() - started, progress.cur_iter)
        progress.complete_iter()
        state.phase = Phase.AFTER_UPDATE if progress.ends_window else Phase.BEFORE_UPDATE
        if has_updated := progress.ends_window and self._step.has_changed_weights:
            progress.last_rates = [each.rates.get_rates()[0] for each in state.optimizers]
        return has_updated

    def _end_iteration(self, first_stage: str, hooks_done: Collection[str] = ()) -> None:
        state, progress = self._state, self._state.progress
        for stage in AFTER_THE_STEP[AFTER_THE_STEP.index(first_stage) :]:
            if stage != "after_epoch" or (progress.ends_epoch and progress.by_epoch):
                state.hooks.call(stage, hooks_done if stage == first_stage else ())
        self._signals.notice_a_lost_launcher()
        self.vote(f"the end of iteration {progress.cur_iter}'s hooks")
        if progress.ends_window:
            state.phase = Phase.BETWEEN_UPDATES
            self._save_if_due()

    def vote(self, purpose: str) -> None:
        """Agree with the other ranks on whether to stop, and write what any has asked for."""
        state, signals = self._state, self._signals
        own = Vote(
            state.stop_requested, signals.received, state.checkpoint_requested, self._saver.ready()
        )
        vote = state.strategy.vote(own, purpose)
        self._is_stopping, state.checkpoint_requested = vote.stop, vote.periodic_checkpoint
        signals.received = signals.received or vote.signal
        if vote.saves:
            self._saver.write_requested(vote.saves)

    def _save_if_due(self) -> None:
        if self._state.checkpoint_requested or (self._is_stopping and not self._saver.is_saved):
            self._saver.answer_request()
            self._state.hooks.call("after_checkpoint")
            self.vote("the checkpoint")  # A stop that came meanwhile needs no further update.

    def _look_for_end_of_pass(self) -> None:
        progress, stream = self._state.progress, self._state.stream
        if progress.ends_epoch:
            stream.finish_epoch()
        elif progress.epoch_len is None and progress.by_epoch:
            has_ended = stream.is_waiting or stream.end_pass_if_exhausted()
            purpose = f"the search for a batch after iteration {progress.cur_iter}"
            have_all = all(self._state.strategy.all_gather(has_ended, purpose))
            stream.is_waiting = has_ended and not have_all
            if have_all:
                progress.ends_epoch = progress.ends_window = True
                self._step.end_window()
        else:
            stream.wait_if_pass_is_over()

    def _on_stream_restart(self) -> None:
        """With `max_iters` nothing looks ahead, so a stream's end shows at the next fetch."""
        progress = self._state.progress
        if progress.epoch_len is None and not progress.by_epoch:
            progress.complete_epoch()
            progress.begin_iter()
            self._state.hooks.call("on_stream_restart")
