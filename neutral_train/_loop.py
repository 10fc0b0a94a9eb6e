"""The training loop. It knows no model: it counts, and calls the hooks and one iteration."""

import logging
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import Any

from neutral_train._metrics import MetricStorage
from neutral_train._signals import StopSignals
from neutral_train.backend.contracts import Rates
from neutral_train.engine._progress import Progress
from neutral_train.engine._seeding import Seeding
from neutral_train.engine._step import Step
from neutral_train.engine._stream import BatchStream
from neutral_train.hooks._hook_list import HookList

_log = logging.getLogger("neutral_train")


class Loop:
    def __init__(
        self,
        data_loader: Any,
        max_epochs: int,
        max_iters: int,
        accumulate: int,
        hooks: HookList,
        metrics: MetricStorage,
        seeding: Seeding,
    ) -> None:
        self.seeding = seeding
        self.stream = BatchStream(data_loader, self._restart_stream)
        self.progress = Progress(max_epochs, max_iters, self.stream.length, accumulate)
        self._hooks = hooks
        self._metrics = metrics
        self.is_stopping = False
        self._is_inside_iter = False
        self._counters_at_update: dict[str, Any] = {}
        self._position_at_update = 0
        self._caveat: str | None = None  # Why going on from here would not be exact.
        self._postponed: list[Callable[[], None]] = []
        # From a checkpoint that a hook saved: the stage, and the hooks that had already run in it.
        self._unfinished: dict[str, Any] | None = None

    def request_stop(self) -> None:
        self.is_stopping = True

    def start(self, signals: StopSignals, rates: Rates) -> None:
        """A run is about to call its hooks."""

    def after_hooks(self) -> None:
        """Every `after_train` has run."""

    def after_failure(self) -> None:
        """`on_exception` is about to be called."""

    def end_run(self) -> None:
        self.is_stopping, self._hooks.running = False, None
        self.stream.release()
        self.seeding.end_run()

    def when_updated(self, action: Callable[[], None]) -> None:
        """Do `action` now, or if an update is under way, as soon as the hooks have seen it."""
        if self._is_inside_iter or self.progress.num_iters_in_window:
            self._postponed.append(action)
        else:
            action()

    def run(self, train_one_iter: Callable[[], None], step: Step, rates: Rates) -> None:
        progress = self.progress
        try:
            if self._unfinished is not None:
                unfinished, self._unfinished = self._unfinished, None
                self._close_iter(unfinished["stage"], unfinished["hooks_done"])
            while not progress.is_finished and not (self.is_stopping and progress.ends_window):
                self._run_iter(train_one_iter, step, rates)
                self._close_iter()
        except BaseException as error:
            can_still_save, is_exact = self._after_losing_iter(error)
            self._give_up_iter()
            with suppress(Exception):  # A framework that has just failed may fail again.
                step.give_up_window()
            if not can_still_save:
                raise
            if is_exact:
                self._caveat = None
            for name in ("cur_iter", "cur_epoch", "inner_iter", "ends_epoch"):
                setattr(progress, name, self._counters_at_update[name])
            _log.warning("The loader failed during the stop (%s). Saving the last update.", error)
        # A stop may have been asked for after the last boundary, or an earlier save have failed.
        self._close_run()

    def _after_losing_iter(self, error: BaseException) -> tuple[bool, bool]:
        """Say whether the stop can go on, and whether nothing has been drawn or computed.

        The signal that asked for the stop may have killed the loader's workers too.
        """
        only_lost_the_batch = self.stream.is_fetching and not self.progress.num_iters_in_window
        return self.is_stopping and only_lost_the_batch and isinstance(error, Exception), True

    def _close_run(self) -> None:
        self._hooks.call("_after_boundary")

    def _has_pass_ended(self) -> bool:
        return self.stream.end_pass_if_exhausted()

    def _before_boundary(self) -> None:
        """Every hook has seen this iteration."""

    def _run_iter(self, train_one_iter: Callable[[], None], step: Step, rates: Rates) -> None:
        progress, hooks, record = self.progress, self._hooks, self._metrics._record
        if not progress.num_iters_in_window:
            self._counters_at_update = vars(progress).copy()
            self._position_at_update = self.stream.position
            self._caveat = None
        progress.begin_iter()
        self.seeding.begin_iter(progress.cur_iter)
        if progress.by_epoch and progress.inner_iter == 0:
            hooks.call("before_epoch")
        hooks.call("before_iter")
        started, num_skipped = perf_counter(), step.num_skipped
        self._is_inside_iter = True
        train_one_iter()
        self.seeding.end_step()
        if progress.ends_epoch:
            self.stream.finish_epoch()
        elif progress.epoch_len is None and progress.by_epoch and self._has_pass_ended():
            progress.ends_epoch = progress.ends_window = True
            step.update_if_waiting()
        self._is_inside_iter = False
        # The loop counts and records, so that an overridden `train_one_iter` need not.
        record("lr", rates.get_rates()[0], progress.cur_iter, False)
        record("iter_time", perf_counter() - started, progress.cur_iter)
        progress.complete_iter()
        if progress.ends_window and step.num_skipped == num_skipped:
            hooks.call("_after_update")

    def _give_up_iter(self) -> None:
        """Leave a state that `on_exception` can save, and that `train` can go on from."""
        self._unfinished = self._cursor(running_hook_is_done=False)
        if self._is_inside_iter or self.progress.num_iters_in_window:
            # The gradients are gone, so their batches are offered again.
            counters = self._counters_at_update
            if counters["num_epochs_completed"] == self.progress.num_epochs_completed:
                # `cur_iter` stays on the iteration that failed.
                vars(self.progress).update(
                    {k: v for k, v in counters.items() if k.startswith("num_")}
                )
                self.stream.go_back_to(self._position_at_update)
            else:  # A pass has ended since, and its batches are out of reach.
                self.stream.go_back_to(self.progress.num_iters_completed_in_epoch)
            self._unfinished = None
            self._caveat = "the file was saved after a failure, whose random numbers are spent."
        self._is_inside_iter, self._postponed, self._hooks.running = False, [], None
        self.stream.is_fetching = False
        self.progress.num_iters_in_window, self.progress.ends_window = 0, True

    def _restart_stream(self) -> None:
        """With `max_iters` nothing looks ahead, so a stream's end shows at the next fetch."""
        if self.progress.epoch_len is None and not self.progress.by_epoch:
            self.progress.complete_epoch()
            self.progress.begin_iter()
            self._hooks.call("_after_restart")

    def _close_iter(self, stage: str = "after_iter", hooks_done: Any = ()) -> None:
        hooks = self._hooks
        if stage == "after_iter":
            hooks.call("after_iter", hooks_done)
            hooks_done = ()
        if self.progress.ends_epoch and self.progress.by_epoch:
            hooks.call("after_epoch", hooks_done)
        while self._postponed and self.progress.ends_window:
            self._postponed.pop(0)()
        self._before_boundary()
        if self.progress.ends_window:
            hooks.call("_after_boundary")

    def _cursor(self, running_hook_is_done: bool) -> dict[str, Any] | None:
        stage, hook = self._hooks.running or ("", None)
        if hook is None or stage not in ("after_iter", "after_epoch"):
            return self._unfinished
        done = self._hooks.keys_through(hook)
        return {"stage": stage, "hooks_done": done if running_hook_is_done else done[:-1]}

    def state_dict(self) -> dict[str, Any]:
        caveat = self._caveat
        if self.progress.num_iters_in_window:
            caveat = "the file was saved inside an accumulation window, without its gradients."
        unfinished = self._cursor(running_hook_is_done=True)
        return {**self.progress.state_dict(), "unfinished": unfinished, "caveat": caveat}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        counters = dict(state)
        self._unfinished, self._caveat = counters.pop("unfinished"), counters.pop("caveat")
        self.progress.load_state_dict(counters)
