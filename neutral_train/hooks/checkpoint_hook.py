"""Periodic checkpoints."""

import logging
from time import monotonic

from neutral_train.hooks.periodic import PeriodicHook
from neutral_train.utils.checks import check_int

__all__ = ["CheckpointHook"]

_log = logging.getLogger("neutral_train")

_SECONDS_BETWEEN_SAVES = 600.0


class CheckpointHook(PeriodicHook):
    """Saves each period, at the end, on a stop and on a failure, after the other hooks.

    Args:
        period: In the unit of the run's limit. None saves each epoch, or with `max_iters` every
            ten minutes.
        max_to_keep: Limits the files that this hook writes. No other file is ever deleted.
    """

    def __init__(self, period: int | None = None, max_to_keep: int | None = None) -> None:
        super().__init__(1 if period is None else period)
        if max_to_keep is not None:
            max_to_keep = check_int("max_to_keep", max_to_keep, 1)
        self._max_to_keep = max_to_keep
        self._follows_the_clock = period is None
        self._is_due = False
        self._saved_at: int | None = None
        self._last_time: float | None = None

    def after_iter(self) -> None:
        if self.trainer._progress.by_epoch:
            return
        if not self._follows_the_clock:
            super().after_iter()
            return
        self._last_time = self._last_time or monotonic()
        if monotonic() - self._last_time >= _SECONDS_BETWEEN_SAVES or self.is_last_iter():
            self._on_period()

    def _on_period(self) -> None:
        self._is_due = True

    @property
    def _is_saved(self) -> bool:
        trainer = self.trainer
        return trainer._progress.num_iters_completed in (self._saved_at, trainer.start_iter)

    def _after_boundary(self) -> None:
        if not (self._is_due or (self.trainer._loop.is_stopping and not self._is_saved)):
            return
        self._is_due = False  # As the file must record it.
        try:
            self._save()
        except BaseException:
            self._is_due = True  # Calling train() again tries again.
            raise
        self._prune()

    def _after_failure(self) -> None:
        """Nothing is pruned: the file before may be the better one to go on from."""
        if not self._is_saved and self.trainer._checkpointer.are_weights_finite():
            _log.info("Saved the last update as %s.", self._save())

    def _save(self) -> str:
        trainer, progress = self.trainer, self.trainer._progress
        if progress.by_epoch and not progress.num_iters_completed_in_epoch:
            name = f"epoch_{progress.num_epochs_completed - 1}.safetensors"
        else:
            name = f"iter_{progress.num_iters_completed - 1}.safetensors"
        trainer._checkpointer.save_periodic(name, trainer.save_checkpoint)
        self._saved_at, self._last_time = progress.num_iters_completed, monotonic()
        return name

    def _after_everything(self) -> None:
        self._prune()  # A resumed run that had already finished may have a new limit.

    def _prune(self) -> None:
        if self._max_to_keep is not None:
            self.trainer._checkpointer.prune(self._max_to_keep)

    def state_dict(self) -> dict[str, bool]:
        """Another hook may save between this one's period and its turn."""
        return {"is_due": self._is_due}

    def load_state_dict(self, state: dict[str, bool]) -> None:
        self._is_due = state["is_due"]
