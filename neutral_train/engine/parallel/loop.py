"""A loop of several ranks. They meet after each iteration, to stop and to save together."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from neutral_train.backend.contracts import Rates
from neutral_train.distributed.communicator import LocalCommunicator
from neutral_train.engine.loop import Failure, Loop
from neutral_train.engine.parallel.step import ParallelStep
from neutral_train.engine.signals import StopSignals
from neutral_train.errors import DistributedError, UsageError
from neutral_train.hooks import CheckpointHook

if TYPE_CHECKING:
    from neutral_train.engine.parallel.checkpointer import ParallelCheckpointer


class ParallelLoop(Loop):
    checkpointer: "ParallelCheckpointer"
    _signals: StopSignals

    def connect(self, ranks: LocalCommunicator) -> None:
        self._ranks = ranks
        self._wants_to_stop = False  # `is_stopping` is what the ranks have agreed.
        self.stream.last_as_long_as(ranks.exchange(self.stream.length, "building the Trainer"))
        self.progress.epoch_len = self.stream.length

    def request_stop(self) -> None:
        self._wants_to_stop = True

    def end_run(self) -> None:
        self._wants_to_stop = self.checkpointer.waits_for_meeting = False
        super().end_run()

    def _agree_on(self, error: BaseException, own: Failure) -> Failure:
        """Save only if every rank is back at the same update, and can say so."""
        if isinstance(error, KeyboardInterrupt) or not self._ranks.share_failure(
            error, is_patient=own.can_save and not self._failed_in_step
        ):
            return Failure(False, False)
        try:
            report = own, self.progress.num_iters_completed, self._signals.received
            failures, counts, signals = zip(*self._ranks.exchange(report, "a failure"), strict=True)
            if not all(each.can_save for each in failures) or len(set(counts)) > 1:
                return Failure(False, False)
            self.checkpointer.gather_states(after_failure=True)
        except DistributedError:
            return Failure(False, False)
        self._signals.received = next(filter(None, signals), None)
        return Failure(True, any(each.is_part_of_stop for each in failures))

    def _give_up(self, error: BaseException, step: Any, is_own_step: bool) -> Failure:
        # There the others may be waiting inside a reduction, where they cannot hear of it.
        self._failed_in_step = self._is_inside_iter and not self.stream.is_fetching
        # No rank can have updated without the one that has failed.
        return super()._give_up(
            error, step, is_own_step and not isinstance(error, DistributedError)
        )

    def start(self, signals: StopSignals, rates: Rates) -> None:
        super().start(signals, rates)
        self._rates, progress = rates, self.progress
        self.checkpointer.waits_for_meeting = True
        own = {
            "max_epochs": progress.max_epochs,
            "max_iters": progress.max_iters,
            "accumulate": progress.accumulate,
            "the iteration to start from": progress.num_iters_completed,
        }
        plans = self._ranks.exchange(own, "the start of train()")
        for name in own:
            if len(set(values := [plan[name] for plan in plans])) > 1:
                raise UsageError(f"The ranks disagree on {name}: {values}. Give all the same.")

    def run(
        self, train_one_iter: Callable[[], None], step: Any, rates: Rates, is_own_step: bool
    ) -> None:
        parallel: ParallelStep = step
        self._meet("the first iteration")
        super().run(lambda: parallel.iterate(train_one_iter), step, rates, is_own_step)

    def _has_pass_ended(self) -> bool:
        purpose = f"the search for a batch after iteration {self.progress.cur_iter}"
        has_ended = self.stream.is_waiting or super()._has_pass_ended()
        have_all = all(self._ranks.exchange(has_ended, purpose))
        self.stream.is_waiting = has_ended and not have_all
        return have_all

    def _before_boundary(self) -> None:
        super()._before_boundary()
        self._meet(f"the end of iteration {self.progress.cur_iter}'s hooks", ends_iter=True)

    def _close_run(self) -> None:
        self._meet("the end of the last iteration", must_gather=True)
        super()._close_run()
        self._meet("the last checkpoint")

    def after_hooks(self) -> None:
        self._meet("the end of train()")
        self._ranks.exchange(None, "the return from train()")  # Every file is written by then.

    def _meet(self, purpose: str, ends_iter: bool = False, must_gather: bool = False) -> None:
        saver, rates = self.checkpointer, self._rates.get_rates()
        savers = [hook for hook in self._hooks if isinstance(hook, CheckpointHook)]
        is_due = any(hook._is_due for hook in savers)
        own = (self._wants_to_stop, self._signals.received, is_due, saver.requested, rates)
        stops, signals, dues, requests, all_rates = zip(
            *self._ranks.exchange(own, purpose), strict=True
        )
        self.is_stopping = any(stops)
        for hook in savers if len(savers) == 1 else ():  # Rank 0's clock counts.
            hook._is_due = dues[0]
        self._signals.received = self._signals.received or next(filter(None, signals), None)
        if rates != all_rates[0]:  # A plateau schedule may have had its metric on rank 0 only.
            self._rates.set_rates(all_rates[0])
        names = list(dict.fromkeys(name for requested in requests for name in requested))
        if must_gather or names or (self.progress.ends_window and (dues[0] or self.is_stopping)):
            saver.gather_states()
        unfinished = self._unfinished
        if ends_iter:  # A run that resumes from these files still owes the periodic one.
            self._unfinished = {"stage": "after_epoch", "hooks_done": self._hooks.keys()}
        try:
            saver.serve(names)
        finally:
            self._unfinished = unfinished

    def after_failure(self) -> None:
        """No more meetings: rank 0 saves what was asked for, and what `on_exception` asks for."""
        self.checkpointer.waits_for_meeting = False
        with suppress(Exception):
            self.checkpointer.serve(self.checkpointer.requested)
