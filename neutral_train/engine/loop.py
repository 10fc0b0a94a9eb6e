"""The training loop, for any number of ranks. It counts, and calls the hooks and the step.

- Counters count completed work and only the loop advances them, so any step can be resumed.
- A run stops, and a periodic checkpoint is written, only between updates, after every hook.
- An iteration is watched if a hook says so, if the step is the user's, or if something is asked for
  or ends with it. Only then must the host wait for its losses, and the ranks vote after it, in
  `DataParallel.vote` (distributed/data_parallel.py). Whatever one of them has asked for, all do.
"""

import logging
from collections.abc import Callable, Collection
from time import monotonic, perf_counter

from neutral_train.backend.patching import attribute
from neutral_train.distributed.strategy import Vote
from neutral_train.engine.hook_list import AFTER_THE_STEP
from neutral_train.engine.optimizer_setup import named_rates
from neutral_train.engine.recovery import Recovery
from neutral_train.engine.saving import Saver, SaveRequest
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
        self._is_stopping = self._watches_window = False  # As the ranks have agreed.
        self._has_ranks = state.strategy.world_size > 1
        progress = state.progress
        is_open_ended = progress.by_epoch and progress.epoch_len is None  # Any batch may end it.
        can_run_ahead = self._has_ranks or step.may_run_ahead
        self._watches_all = step.is_own or is_open_ended or not can_run_ahead

    def run(self, train_one_iter: Callable[[], None], deadline: float) -> None:
        state, self._deadline = self._state, deadline
        with (
            attribute(state.stream, "on_restart", self._on_stream_restart),
            attribute(state, "read_late_metrics", self._step.read_late_metrics),
            attribute(state, "is_watched", True),
            attribute(state.metrics, "journal", None),
            attribute(self._saver, "before_a_save", self._step.catch_up),
        ):
            self._run(train_one_iter)

    def _run(self, train_one_iter: Callable[[], None]) -> None:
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
                state.is_watched = self._watches_all or self._is_watched()
                has_updated = self._train(train_one_iter)
                if monotonic() >= self._deadline:
                    self._stop_for_time()
                self._end_iteration("after_update" if has_updated else "after_iter")
        except BaseException as error:
            # A variable that held `error` would tie its traceback to this frame, and to the model.
            earlier = self._recovery.earlier_failure(error)
            if not self._recovery.save_last_update(earlier or error):
                if earlier is None:
                    raise
                try:
                    raise earlier from None
                finally:
                    del earlier
            _log.warning("The stop did not wait: %s. The run stands at its last update.", error)
            return
        self.vote("the end of the last iteration")
        self._saver.gather()  # Rank 0 may save by itself later.
        self._save_if_due()  # A stop may have come since, or an earlier save have failed.
        if not self._is_stopping:
            state.stream.raise_failure_ahead()

    def _is_watched(self) -> bool:
        """In the step, the ranks agree on it. Inside a window they do not meet, so did earlier."""
        state, progress = self._state, self._state.progress
        if self._has_ranks and not progress.ends_window:
            return self._watches_window
        self._watches_window = False
        return (
            progress.ends_epoch
            or progress.is_last_iter
            or state.hooks.watch(progress)
            or self._has_requests()
            or monotonic() >= self._deadline
            or self._watches_next_window(is_under_way=True)
        )

    def _watches_next_window(self, is_under_way: bool) -> bool:
        progress = self._state.progress
        if not self._has_ranks or progress.accumulate == 1:
            return False
        return self._watches_all or any(
            each.ends_epoch or self._state.hooks.watch(each)
            for each in progress.inside_next_window(is_under_way)
        )

    def _has_requests(self) -> bool:
        state = self._state
        return state.stop_requested or state.checkpoint_requested or self._saver.has_requests

    def _stop_for_time(self) -> None:
        state = self._state
        if not (state.stop_requested or state.progress.is_finished):
            _log.info("max_time is up. %s", state.how_to_continue)
            state.stop_requested = True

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
        if must_vote := state.is_watched if self._has_ranks else self._has_requests():
            self.vote(f"the end of iteration {progress.cur_iter}'s hooks")
        if progress.ends_window:
            state.phase = Phase.BETWEEN_UPDATES
            if must_vote:
                self._save_if_due()

    def vote(self, purpose: str) -> None:
        """Agree with the other ranks on whether to stop, and write what any has asked for."""
        state, signals = self._state, self._signals
        self._step.catch_up()
        asked = state.stop_requested, signals.received, state.checkpoint_requested
        own = Vote(*asked, self._saver.ready(), self._watches_next_window(is_under_way=False))
        vote = state.strategy.vote(own, purpose)
        self._watches_window = vote.watches_next_window
        self._is_stopping, state.checkpoint_requested = vote.stop, vote.periodic_checkpoint
        signals.received = signals.received or vote.signal
        if vote.saves:
            self._saver.write_requested([SaveRequest(*each) for each in vote.saves])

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
            have_all = all(self._state.strategy.meet(has_ended, purpose))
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
            self._step.read_late_metrics()
            progress.complete_epoch()
            progress.begin_iter()
            self._state.hooks.call("on_stream_restart")
