"""Advances the learning-rate schedule."""

from neutral_train.hooks.base import HookBase
from neutral_train.hooks.metric_reader import MetricReader

__all__ = ["LRUpdateHook"]


class LRUpdateHook(HookBase):
    """Steps the schedule after each update and each pass.

    Args:
        metric: The logged value that a plateau schedule reads.
    """

    priority = 2

    def __init__(self, metric: str = "Eval Metric") -> None:
        self._reader = MetricReader(metric, "The plateau schedule", "register LRUpdateHook(name)")

    def after_iter(self) -> None:
        progress, scheduler = self.trainer.run_state.progress, self.trainer.lr_scheduler
        if progress.ends_window:
            scheduler.iter_update(None if scheduler.by_epoch else self._new_reading())
        if progress.ends_epoch and not progress.by_epoch:
            self._epoch_update()

    def after_epoch(self) -> None:
        self._epoch_update()

    def on_stream_restart(self) -> None:
        self._epoch_update()

    def after_train(self) -> None:
        if self.trainer.run_state.progress.is_finished and self.trainer.lr_scheduler.needs_metric:
            self._reader.warn_if_never_logged(self.metric_storage)

    def _epoch_update(self) -> None:
        scheduler = self.trainer.lr_scheduler
        scheduler.epoch_update(self._new_reading() if scheduler.by_epoch else None)

    def _new_reading(self) -> float | None:
        if not self.trainer.lr_scheduler.needs_metric:
            return None
        return self._reader.take(self.trainer)

    def state_dict(self) -> dict[str, int]:
        """Return how many values of the metric have been read."""
        return {"num_readings": self._reader.num_seen}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Go on from a `state` that `state_dict` returned."""
        self._reader.num_seen = state["num_readings"]
