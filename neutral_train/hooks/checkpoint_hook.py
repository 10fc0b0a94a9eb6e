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
        self._saved_at: int | None = None

    def _on_period(self) -> None:
        self._is_due = True

    def _after_boundary(self) -> None:
        trainer = self.trainer
        if not (self._is_due or trainer._loop.is_stopping):
            return
        completed = trainer._progress.num_iters_completed
        if not self._is_due and completed in (self._saved_at, trainer.start_iter):
            return
        if trainer.train_by_epoch and self.is_last_inner_iter():
            name = f"epoch_{trainer.cur_epoch}.safetensors"
        else:
            name = f"iter_{trainer.cur_iter}.safetensors"
        self._is_due = False  # As the file must record it.
        try:
            trainer._checkpointer.save_periodic(name, trainer.save_checkpoint)
        except BaseException:
            self._is_due = True  # Calling train() again tries again.
            raise
        self._saved_at = completed
        self._prune()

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
