"""Periodic checkpoints."""

from time import monotonic

from neutral_train.engine.progress import Progress
from neutral_train.hooks.periodic import PeriodicHook
from neutral_train.utils.checks import check_int

__all__ = ["CheckpointHook"]

_SECONDS_BETWEEN_SAVES = 600.0


class CheckpointHook(PeriodicHook):
    """Asks for a checkpoint each period and at the end. A stop or a failure saves without it.

    Args:
        period: In the unit of the run's limit. None saves each epoch, or with `max_iters` every
            ten minutes.
        max_to_keep: Limits the files named epoch_N and iter_N. No other file is ever deleted.
    """

    def __init__(self, period: int | None = None, max_to_keep: int | None = None) -> None:
        super().__init__(1 if period is None else period)
        if max_to_keep is not None:
            max_to_keep = check_int("max_to_keep", max_to_keep, 1)
        self._max_to_keep = max_to_keep
        self._follows_the_clock = period is None
        self._last_time: float | None = None

    def after_iter(self) -> None:
        if self.trainer.run_state.progress.by_epoch:
            return
        if not self._follows_the_clock:
            super().after_iter()
            return
        self._last_time = self._last_time or monotonic()
        if monotonic() - self._last_time >= _SECONDS_BETWEEN_SAVES or self.is_last_iter():
            self._on_period()

    def watches(self, progress: Progress) -> bool:
        return not (progress.by_epoch or self._follows_the_clock) and super().watches(progress)

    def _on_period(self) -> None:
        self.trainer.request_checkpoint()

    def after_checkpoint(self) -> None:
        self._last_time = monotonic()
        self._prune()

    def on_finish(self) -> None:
        self._prune()  # A resumed run that had already finished may have a new limit.

    def _prune(self) -> None:
        if self._max_to_keep is not None:
            self.trainer.prune_checkpoints(self._max_to_keep)

    def state_dict(self) -> dict[str, bool]:
        """Another hook may save between this one's request and the loop's answer."""
        return {"is_due": self.trainer.run_state.checkpoint_requested}

    def load_state_dict(self, state: dict[str, bool]) -> None:
        """Go on from a `state` that `state_dict` returned."""
        if state["is_due"]:
            self.trainer.request_checkpoint()
