"""The training loop. It knows no model: it counts, and calls the hooks and one iteration."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

from neutral_train._metrics import MetricStorage
from neutral_train.backend.contracts import Rates
from neutral_train.engine._progress import Progress
from neutral_train.engine._stream import BatchStream
from neutral_train.hooks._hook_list import HookList


class Loop:
    def __init__(
        self,
        data_loader: Any,
        max_epochs: int,
        max_iters: int,
        hooks: HookList,
        metrics: MetricStorage,
    ) -> None:
        self.stream = BatchStream(data_loader, self._restart_stream)
        self.progress = Progress(max_epochs, max_iters, self.stream.length)
        self._hooks = hooks
        self._metrics = metrics
        self.is_stopping = False
        self.is_inside_iter = False
        # From a checkpoint that a hook saved: the stage, and the hooks that had already run in it.
        self._unfinished: dict[str, Any] | None = None

    def run(self, train_one_iter: Callable[[], None], rates: Rates) -> None:
        progress, hooks, record = self.progress, self._hooks, self._metrics._record
        if self._unfinished is not None:
            unfinished, self._unfinished = self._unfinished, None
            self._close_iter(unfinished["stage"], unfinished["hooks_done"])
        while not progress.is_finished and not self.is_stopping:
            progress.begin_iter()
            if progress.by_epoch and progress.inner_iter == 0:
                hooks.call("before_epoch")
            hooks.call("before_iter")
            started = perf_counter()
            self.is_inside_iter = True
            train_one_iter()
            self._find_end_of_pass()
            self.is_inside_iter = False
            # The loop counts and records, so that an overridden `train_one_iter` need not.
            record("lr", rates.get_rates()[0], progress.cur_iter, False)
            record("iter_time", perf_counter() - started, progress.cur_iter)
            progress.complete_iter()
            self._close_iter()

    def _find_end_of_pass(self) -> None:
        progress = self.progress
        if progress.ends_epoch:
            self.stream.finish_epoch()
        elif progress.epoch_len is None and progress.by_epoch:
            progress.ends_epoch = self.stream.end_pass_if_exhausted()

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
        hooks.call("_after_boundary")

    def state_dict(self) -> dict[str, Any]:
        unfinished = self._unfinished
        if self._hooks.running is not None:
            stage, hook = self._hooks.running
            if stage in ("after_iter", "after_epoch"):
                unfinished = {"stage": stage, "hooks_done": self._hooks.keys_through(hook)}
        return {**self.progress.state_dict(), "unfinished": unfinished}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        counters = dict(state)
        self._unfinished = counters.pop("unfinished")
        self.progress.load_state_dict(counters)
