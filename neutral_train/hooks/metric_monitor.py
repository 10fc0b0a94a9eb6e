"""The base of hooks that follow whether a metric improves."""

import math
from typing import Any

from neutral_train.engine.progress import Progress
from neutral_train.hooks.base import HookBase
from neutral_train.hooks.metric_reader import MetricReader
from neutral_train.utils.checks import check_choice, check_number


class MetricMonitor(HookBase):
    """Judges each new value of `metric`: an evaluation's at once, and any other after an epoch.

    With `max_iters`, all are judged at once.
    """

    priority = 9  # After the hooks that log the metric.

    def __init__(self, metric: str, mode: str, min_delta: float = 0.0) -> None:
        self._sign = 1.0 if check_choice("mode", mode, ("min", "max")) == "max" else -1.0
        self._min_delta = check_number("min_delta", min_delta)
        self._reader = MetricReader(metric, self.class_name)
        self.best: float | None = None
        self._num_worse = 0  # Readings since the best one.

    def _on_reading(self, value: float, improved: bool) -> None:
        raise NotImplementedError

    def after_iter(self) -> None:
        is_evaluated = self._reader.metric in self.metric_storage.evaluation_names
        if is_evaluated or not self.trainer.run_state.progress.by_epoch:
            self._judge()

    def watches(self, progress: Progress) -> bool:
        """An evaluation's iteration is watched already. So is the end of an epoch."""
        storage, metric = self.metric_storage, self._reader.metric
        may_be_the_steps = metric in storage.histories or not storage.loss_names
        return may_be_the_steps and not (progress.by_epoch or metric in storage.evaluation_names)

    def after_epoch(self) -> None:
        self._judge()

    def after_train(self) -> None:
        if self.trainer.run_state.progress.is_finished:
            self._reader.warn_if_never_logged(self.metric_storage)

    def _judge(self) -> None:
        if self.trainer.run_state.strategy.rank:  # Rank 0 decides for all.
            return
        value = self._reader.take(self.trainer)
        if value is None:
            return
        improved = not math.isnan(value) and (
            self.best is None or self._sign * (value - self.best) > self._min_delta
        )
        self.best, self._num_worse = (value, 0) if improved else (self.best, self._num_worse + 1)
        self._on_reading(value, improved)

    def state_dict(self) -> dict[str, Any]:
        """Return the best value, and how many worse ones have followed."""
        return {
            "metric": self._reader.metric,
            "best": self.best,
            "num_worse": self._num_worse,
            "num_readings": self._reader.num_seen,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a `state` that `state_dict` returned."""
        if state["metric"] == self._reader.metric:  # Another metric's best means nothing here.
            self.best, self._num_worse = state["best"], state["num_worse"]
            self._reader.num_seen = state["num_readings"]
