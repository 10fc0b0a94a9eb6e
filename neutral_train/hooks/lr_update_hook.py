"""Advances the learning-rate schedule."""

import logging

from neutral_train.hooks.base import HookBase
from neutral_train.hooks.metric_reader import MetricReader
from neutral_train.schedules import Constant

__all__ = ["LRUpdateHook"]

_log = logging.getLogger("neutral_train")


class LRUpdateHook(HookBase):
    """Steps the schedule after each update and each pass. A plateau schedule reads `metric`."""

    priority = 2

    def __init__(self, metric: str = "Eval Metric") -> None:
        self._readings = MetricReader(metric, "The plateau schedule", "register LRUpdateHook(name)")

    def before_train(self) -> None:
        trainer, scheduler = self.trainer, self.trainer.lr_scheduler
        planned = scheduler._clock.total_steps
        if scheduler._chooses_unit and not scheduler.warmup_by_epoch:
            return
        if scheduler.by_epoch and 0 < 2 * trainer.max_epochs < planned:
            _log.warning(
                "The schedule is made for %d steps, but moves once an epoch, so %d times. To move "
                "it at each update, pass by_epoch=False.",
                *(planned, trainer.max_epochs),
            )
        wrapped = scheduler.torch_scheduler
        changes = wrapped is not None and not isinstance(wrapped, Constant)
        counts_epochs = (scheduler.by_epoch and changes) or (
            scheduler.warmup_by_epoch and scheduler.warmup_t > 0
        )
        if trainer.train_by_epoch or not counts_epochs:
            return
        if trainer.epoch_len is None or trainer.epoch_len >= trainer._progress.max_iters:
            _log.warning(
                "The schedule counts epochs, so it moves only when a pass over the data ends, and "
                "that %s within max_iters. To count updates, pass by_epoch=False and "
                "warmup_by_epoch=False.",
                "may not happen" if trainer.epoch_len is None else "does not happen",
            )

    def after_iter(self) -> None:
        progress, scheduler = self.trainer._progress, self.trainer.lr_scheduler
        if progress.ends_window:
            scheduler.iter_update(None if scheduler.by_epoch else self._new_reading())
        if progress.ends_epoch and not progress.by_epoch:
            self._epoch_update()

    def after_epoch(self) -> None:
        self._epoch_update()

    def _after_restart(self) -> None:
        self._epoch_update()

    def after_train(self) -> None:
        if self.trainer._progress.is_finished and self.trainer.lr_scheduler._clock.needs_metric:
            self._readings.warn_if_never_logged(self.metric_storage)

    def _epoch_update(self) -> None:
        scheduler = self.trainer.lr_scheduler
        scheduler.epoch_update(self._new_reading() if scheduler.by_epoch else None)

    def _new_reading(self) -> float | None:
        if not self.trainer.lr_scheduler._clock.needs_metric:
            return None
        return self._readings.take(self.trainer)

    def state_dict(self) -> dict[str, int]:
        return {"num_readings": self._readings.num_seen}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._readings.num_seen = state["num_readings"]
