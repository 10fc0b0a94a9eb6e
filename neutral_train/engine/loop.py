"""The training loop. It knows no model: it counts, and calls the hooks and one iteration."""

import logging
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

from neutral_train.backend.contracts import Rates
from neutral_train.engine.hook_list import HookList
from neutral_train.engine.metric_storage import MetricStorage
from neutral_train.engine.progress import Progress
from neutral_train.engine.rollback import Rollback
from neutral_train.engine.seeding import Seeding
from neutral_train.engine.signals import StopSignals, StopTimeout
from neutral_train.engine.step import Step
from neutral_train.engine.stream import BatchStream
from neutral_train.hooks import EvalHook

_log = logging.getLogger("neutral_train")


class Failure(NamedTuple):
    can_save: bool  # The run stands at an update, which a resume can go on from.
    is_part_of_stop: bool  # The stop has cut it short, or its signal has killed the workers.


class Loop:
    def __init__(
        self,
        data_loader: Any,
        source: Any,
        max_epochs: int,
        max_iters: int,
        accumulate: int,
        hooks: HookList,
        metrics: MetricStorage,
        seeding: Seeding,
        scheduler: Callable[[], Any],
    ) -> None:
        self.seeding = seeding
        self.stream = BatchStream(data_loader, source, self._restart_stream)
        self.progress = Progress(max_epochs, max_iters, self.stream.length, accumulate)
        self._hooks = hooks
        self._metrics = metrics
        self.rewinder = Rollback(self.progress, self.stream, metrics, hooks, scheduler)
        self._signals: StopSignals | None = None
        self.is_stopping = False
        self.last_rate: float | None = None  # Of the last update.
        self._is_inside_iter = False
        self._is_before_update = False  # From a window's first hook until its update is counted.
        self._is_before_boundary = False  # From there until every hook has seen it.
        self._caveat: str | None = None  # Why going on from here would not be exact.
        self._postponed: list[Callable[[], None]] = []
        # From a checkpoint that a hook saved: the stage, and the hooks that had already run in it.
        self._unfinished: dict[str, Any] | None = None

    def request_stop(self) -> None:
        self.is_stopping = True

    @property
    def has_hooks_to_run(self) -> bool:
        return self._unfinished is not None

    def set_deadline(self) -> None:
        if self._signals is not None:
            self._signals.set_deadline()

    def can_be_cut_short(self, by_signal: bool) -> bool:
        """Whether the run is in work that a resume would simply do again."""
        _, hook = self._hooks.running or ("", None)
        is_evaluating = isinstance(hook, EvalHook) and hook._is_evaluating
        return self.stream.is_fetching or (by_signal and is_evaluating)

    def start(self, signals: StopSignals, rates: Rates) -> None:
        """A run is about to call its hooks."""
        self._signals = signals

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

    def run(
        self, train_one_iter: Callable[[], None], step: Step, rates: Rates, is_own_step: bool
    ) -> None:
        progress = self.progress
        try:
            if self._unfinished is not None:
                unfinished, self._unfinished = self._unfinished, None
                self._is_before_boundary = True
                self._close_iter(unfinished["stage"], unfinished["hooks_done"])
            while not progress.is_finished and not (self.is_stopping and progress.ends_window):
                self._run_iter(train_one_iter, step, rates)
                self._close_iter()
        except BaseException as error:
            failure = self._agree_on(error, self._give_up(error, step, is_own_step))
            if not (failure.can_save and self._save_after_failure() and failure.is_part_of_stop):
                raise
            _log.warning("The stop did not wait: %s. The last update is saved.", error)
            return
        # A stop may have been asked for after the last boundary, or an earlier save have failed.
        self._close_run()
        if not self.is_stopping:
            self.stream.raise_failure_ahead()

    def _give_up(self, error: BaseException, step: Step, is_own_step: bool) -> Failure:
        """Leave a state that can be saved, and that `train` can go on from."""
        stream, (stage, _) = self.stream, self._hooks.running or (None, None)
        was_signalled = self._signals is not None and self._signals.received is not None
        is_part_of_stop = isinstance(error, StopTimeout) or (was_signalled and stream.is_fetching)
        is_whole = False
        if self._is_before_update:
            # A step of the user's own may have changed anything, once it has had a batch.
            is_whole = not (step.has_begun_update or (is_own_step and step.has_had_a_batch))
            self._unfinished, self._caveat = None, None
            try:
                step.give_up_window()
                self.rewinder.rewind()
            except Exception:  # A framework that has just failed may fail again.
                is_whole = False
            if not is_whole:
                self._caveat = "the file was saved after a failure in the middle of a step."
        elif self._is_before_boundary:
            is_whole = stage in (None, "after_iter", "after_epoch")
            all_done = {"stage": "after_epoch", "hooks_done": self._hooks.keys()}
            self._unfinished = self._cursor(running_hook_is_done=False) or all_done
        self._is_inside_iter = self._is_before_update = self._is_before_boundary = False
        self._postponed, self._hooks.running, stream.is_fetching = [], None, False
        self.progress.num_iters_in_window, self.progress.ends_window = 0, True
        can_save = is_whole and not isinstance(error, KeyboardInterrupt)
        return Failure(can_save, is_part_of_stop)

    def _agree_on(self, error: BaseException, own: Failure) -> Failure:
        return own

    def _save_after_failure(self) -> bool:
        try:
            self._hooks.call("_after_failure")
        except Exception as error:  # It must not hide the first one.
            _log.error("The last update could not be saved: %s", error)
            return False
        finally:
            self._hooks.running = None
        return True

    def _close_run(self) -> None:
        self._hooks.call("_after_boundary")

    def _has_pass_ended(self) -> bool:
        return self.stream.end_pass_if_exhausted()

    def _before_boundary(self) -> None:
        """Every hook has seen this iteration."""
        if self._signals is not None:
            self._signals.notice_a_lost_launcher()

    def _run_iter(self, train_one_iter: Callable[[], None], step: Step, rates: Rates) -> None:
        progress, hooks, record = self.progress, self._hooks, self._metrics._record
        if not progress.num_iters_in_window:
            self.rewinder.remember()
            self._is_before_update, self._caveat = True, None
            step.has_begun_update = step.has_had_a_batch = False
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
        else:
            self.stream.wait_if_pass_is_over()
        self._is_inside_iter = False
        # The loop counts and records, so that an overridden `train_one_iter` need not.
        record("lr", rate := rates.get_rates()[0], progress.cur_iter, False)
        record("iter_time", perf_counter() - started, progress.cur_iter)
        progress.complete_iter()
        if progress.ends_window:
            self._is_before_update, self._is_before_boundary = False, True
            if step.num_skipped == num_skipped:
                self.last_rate = rate
                hooks.call("_after_update")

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
            self._is_before_boundary = False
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
        notes = {"unfinished": unfinished, "caveat": caveat, "last_rate": self.last_rate}
        return {**self.progress.state_dict(), **notes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        counters = dict(state)
        self._unfinished, self._caveat = counters.pop("unfinished"), counters.pop("caveat")
        self.last_rate = counters.pop("last_rate", None)
        self.progress.load_state_dict(counters)
