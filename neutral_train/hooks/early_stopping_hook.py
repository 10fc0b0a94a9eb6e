"""Stops a run that no longer improves."""

import logging
from typing import Any

from neutral_train.hooks.metric_monitor import MetricMonitor
from neutral_train.utils.checks import check_int

__all__ = ["EarlyStoppingHook"]

_log = logging.getLogger("neutral_train")


class EarlyStoppingHook(MetricMonitor):
    """Stops once `patience` values of `metric` in a row have not beaten the best by `min_delta`.

    A run that stopped early stays stopped when it is resumed, unless `patience` has been raised.

    Args:
        metric: A logged name, such as one that an `EvalHook` gives.
        mode: "min" or "max": which is better.
        patience: Counts new values of the metric, not epochs.
        min_delta: A smaller gain is none.
    """

    def __init__(self, metric: str, mode: str, patience: int, *, min_delta: float = 0.0) -> None:
        super().__init__(metric, mode, min_delta)
        self._patience = check_int("patience", patience)

    def before_train(self) -> None:
        self._stop_if_out_of_patience()

    def _on_reading(self, value: float, improved: bool) -> None:
        self._stop_if_out_of_patience()

    def has_ended_run(self, saved: Any) -> bool:
        is_own = saved["metric"] == self._reader.metric
        return bool(is_own and saved["num_worse"] >= max(self._patience, 1))

    def _stop_if_out_of_patience(self) -> None:
        if self._num_worse >= max(self._patience, 1):
            _log.info(
                "Stopping early: the last %d values of %s have not improved on %s.",
                *(self._num_worse, self._reader.metric, self.best),
            )
            self.trainer.request_stop()
