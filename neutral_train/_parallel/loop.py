"""A loop of several ranks. They meet after each iteration, to stop and to save together."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from neutral_train._loop import Loop
from neutral_train._parallel.step import ParallelStep
from neutral_train._signals import StopSignals
from neutral_train.backend.contracts import Rates
from neutral_train.distributed._communicator import Serial, StopWithoutBatch
from neutral_train.errors import UsageError
from neutral_train.hooks import CheckpointHook

if TYPE_CHECKING:
    from neutral_train._parallel.checkpointer import ParallelCheckpointer

_log = logging.getLogger("neutral_train")


class ParallelLoop(Loop):
    checkpointer: "ParallelCheckpointer"

    def connect(self, ranks: Serial) -> None:
        self._ranks = ranks
        self._wants_to_stop = False  # `is_stopping` is what the ranks have agreed.
        self._has_warned_of_lengths = False
        self._lengths = ranks.exchange(self.stream.length, "building the Trainer")
        shortest = None if None in self._lengths else min(filter(None, self._lengths))
        self.stream.shorten(shortest)
        self.progress.epoch_len = shortest

    def request_stop(self) -> None:
        self._wants_to_stop = True

    def end_run(self) -> None:
        self._wants_to_stop = self.checkpointer.waits_for_meeting = False
        super().end_run()

    def _after_losing_iter(self, error: BaseException) -> tuple[bool, bool]:
        if not isinstance(error, StopWithoutBatch):
            if not (
                self._wants_to_stop and self.stream.is_fetching and isinstance(error, Exception)
            ):
                return False, False
            self._ranks.interrupt()
        is_exact = self.stream.is_fetching and not self.progress.num_iters_in_window
        return True, all(self._ranks.exchange(is_exact, "the stop"))

    def start(self, signals: StopSignals, rates: Rates) -> None:
        super().start(signals, rates)
        self._signals, self._rates, progress = signals, rates, self.progress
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
        if len(set(self._lengths)) > 1 and progress.epoch_len is not None:
            self._warn_of_lengths(f"The ranks' loaders have {self._lengths} batches")

    def _warn_of_lengths(self, finding: str) -> None:
        if not self._has_warned_of_lengths:
            self._has_warned_of_lengths = True
            _log.warning(
                "%s. Each epoch ends with the shortest, and the other ranks' last batches are left "
                "out. nt.data.Loader shares every sample out.",
                finding,
            )

    def run(self, train_one_iter: Callable[[], None], step: Any, rates: Rates) -> None:
        parallel: ParallelStep = step
        self._meet("the first iteration")
        super().run(lambda: parallel.iterate(train_one_iter), step, rates)

    def _has_pass_ended(self) -> bool:
        purpose = f"the search for a batch after iteration {self.progress.cur_iter}"
        ended = self._ranks.exchange(super()._has_pass_ended(), purpose)
        if any(ended) and not all(ended):
            self._warn_of_lengths(f"The stream of rank {ended.index(True)} ends before others")
            if not ended[self._ranks.rank]:
                self.stream.drop_rest_of_pass()
        return any(ended)

    def _before_boundary(self) -> None:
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
        is_due = any(isinstance(hook, CheckpointHook) and hook._is_due for hook in self._hooks)
        own = (self._wants_to_stop, self._signals.received, is_due, saver.requested, rates)
        stops, signals, dues, requests, all_rates = zip(
            *self._ranks.exchange(own, purpose), strict=True
        )
        self.is_stopping = any(stops)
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
