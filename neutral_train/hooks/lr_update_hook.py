"""Advances the learning-rate schedule."""

from neutral_train.engine.progress import Progress
from neutral_train.hooks.base import HookBase
from neutral_train.hooks.metric_reader import MetricReader

__all__ = ["LRUpdateHook"]


class LRUpdateHook(HookBase):
    """Steps the schedules after each update and each pass.

    Args:
        metric: The logged value that a plateau schedule reads.
    """

    priority = 2

    def __init__(self, metric: str = "Eval Metric") -> None:
        self._reader = MetricReader(metric, "The plateau schedule", "register LRUpdateHook(name)")

    def after_iter(self) -> None:
        state = self.trainer.run_state
        if state.progress.ends_window:
            if self._reader.metric in state.metrics.evaluation_names:
                self._follow_evaluations()
            reading = self._new_reading(by_epoch=False)
            for scheduler in state.schedulers:
                scheduler.iter_update(reading)
        if state.progress.ends_epoch and not state.progress.by_epoch:
            self._epoch_update()

    def watches(self, progress: Progress) -> bool:
        schedulers = self.trainer.run_state.schedulers
        return any(each.needs_metric and not each.by_epoch for each in schedulers)

    def after_epoch(self) -> None:
        self._epoch_update()

    def on_stream_restart(self) -> None:
        self._epoch_update()

    def after_train(self) -> None:
        state = self.trainer.run_state
        if state.progress.is_finished and any(each.needs_metric for each in state.schedulers):
            self._reader.warn_if_never_logged(self.metric_storage)

    def _follow_evaluations(self) -> None:
        """By epochs, a plateau schedule would miss all but the last of an epoch's scores."""
        state = self.trainer.run_state
        if state.metrics.latest_iter.get(self._reader.metric) == state.progress.cur_iter:
            for scheduler in state.schedulers:
                if scheduler.needs_metric and scheduler.by_epoch and scheduler.chooses_unit:
                    scheduler.count_updates()

    def _epoch_update(self) -> None:
        reading = self._new_reading(by_epoch=True)
        for scheduler in self.trainer.run_state.schedulers:
            scheduler.epoch_update(reading)

    def _new_reading(self, by_epoch: bool) -> float | None:
        for scheduler in self.trainer.run_state.schedulers:
            if scheduler.needs_metric and scheduler.by_epoch == by_epoch:
                return self._reader.take(self.trainer)
        return None

    def state_dict(self) -> dict[str, int]:
        """Return how many values of the metric have been read."""
        return {"num_readings": self._reader.num_seen}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Go on from a `state` that `state_dict` returned."""
        self._reader.num_seen = state["num_readings"]
