"""Periodic checkpoints."""

from neutral_train._checks import check_int
from neutral_train.hooks._periodic import PeriodicHook

__all__ = ["CheckpointHook"]


class CheckpointHook(PeriodicHook):
    """Saves each period, at the end and on a stop, after that boundary's other hooks.

    `max_to_keep` limits the files that this hook writes. No other file is ever deleted.
    """

    def __init__(self, period: int, max_to_keep: int | None = None) -> None:
        super().__init__(period)
        if max_to_keep is not None:
            max_to_keep = check_int("max_to_keep", max_to_keep, 1)
        self._max_to_keep = max_to_keep
        self._is_due = False

    def _on_period(self) -> None:
        self._is_due = True

    def _after_boundary(self) -> None:
        trainer = self.trainer
        if not (self._is_due or trainer._loop.is_stopping):
            return
        self._is_due = False
        if trainer.train_by_epoch and self.is_last_inner_iter():
            name = f"epoch_{trainer.cur_epoch}.safetensors"
        else:
            name = f"iter_{trainer.cur_iter}.safetensors"
        trainer._checkpointer.save_periodic(name, self._max_to_keep, trainer.save_checkpoint)
