"""The base of hooks that act every so many epochs, updates or iterations."""

from neutral_train.engine.progress import Progress
from neutral_train.errors import UsageError
from neutral_train.hooks.base import HookBase
from neutral_train.utils.checks import check_choice, check_int


class PeriodicHook(HookBase):
    """Calls `_on_period` every `period` and once at the end. No `unit` takes the limit's."""

    def __init__(self, period: int, unit: str | None = None) -> None:
        self._period = check_int("period", period)
        self._unit = None if unit is None else check_choice("unit", unit, ("epoch", "update"))

    def _on_period(self) -> None:
        raise NotImplementedError

    def after_epoch(self) -> None:
        if self._unit != "update" and (self.every_n_epochs(self._period) or self.is_last_epoch()):
            self._on_period()

    def after_iter(self) -> None:
        progress = self.trainer.run_state.progress
        if self._is_due(progress, progress.num_updates_completed):
            self._on_period()

    def watches(self, progress: Progress) -> bool:
        return self._is_due(progress, progress.num_updates_completed + 1)

    def _is_due(self, progress: Progress, num_updates: int) -> bool:
        if self._unit == "update" or (self._unit is None and progress.max_updates):
            count, may_be_due = num_updates, progress.ends_window
        elif progress.by_epoch:
            return False
        elif self._unit is None:
            count, may_be_due = progress.cur_iter + 1, True
        elif progress.epoch_len is None:
            raise UsageError(
                f"{self.class_name} cannot count epochs under max_iters, because the data has no "
                "length. Pass unit='update', or use max_epochs."
            )
        else:
            count, may_be_due = progress.cur_epoch + 1, progress.ends_epoch
        is_due = may_be_due and self._period > 0 and count % self._period == 0
        return is_due or progress.is_last_iter
