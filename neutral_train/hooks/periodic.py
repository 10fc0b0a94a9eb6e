"""The base of hooks that act every so many epochs or iterations."""

from neutral_train.hooks.base import HookBase
from neutral_train.utils.checks import check_int


class PeriodicHook(HookBase):
    """Calls `_on_period` every `period`, in the unit of the run's limit, and once at the end."""

    def __init__(self, period: int) -> None:
        self._period = check_int("period", period)

    def _on_period(self) -> None:
        raise NotImplementedError

    def after_epoch(self) -> None:
        if self.every_n_epochs(self._period) or self.is_last_epoch():
            self._on_period()

    def after_iter(self) -> None:
        if self.trainer.run_state.progress.by_epoch:
            return
        if self.every_n_iters(self._period) or self.is_last_iter():
            self._on_period()
