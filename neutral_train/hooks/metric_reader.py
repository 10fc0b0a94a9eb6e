"""Follows a metric that is logged only now and then."""

import logging

from neutral_train.engine.metric_storage import MetricStorage
from neutral_train.engine.objective import TOTAL_LOSS
from neutral_train.engine.stages import is_users_hook
from neutral_train.engine.state import TrainerLike
from neutral_train.errors import UsageError
from neutral_train.hooks.eval_hook import EvalHook
from neutral_train.utils.checks import listing, suggestion

_log = logging.getLogger("neutral_train")


class MetricReader:
    """Hands out each logged value of one metric once."""

    def __init__(self, metric: str, reader: str, how_to_choose: str = "pass its name") -> None:
        self.metric = metric
        self.num_seen = 0
        self._reader, self._how_to_choose = reader, how_to_choose
        self._warned = False

    def take(self, trainer: TrainerLike) -> float | None:
        """Return the latest value if it is new, else None."""
        storage = trainer.run_state.metrics
        if not (count := storage.num_recorded(self.metric)):
            if trainer.run_state.strategy.rank == 0 and not _may_still_come(trainer):
                raise UsageError(self._never_logged(storage))
            if storage.evaluation_names:  # An evaluation has run, and did not give it.
                self.warn_if_never_logged(storage)
            return None
        if count == self.num_seen:
            return None
        self.num_seen = count
        return storage.histories[self.metric].latest

    def warn_if_never_logged(self, storage: MetricStorage) -> None:
        if not storage.num_recorded(self.metric) and not self._warned:
            self._warned = True
            _log.warning("%s", self._never_logged(storage))

    def _never_logged(self, storage: MetricStorage) -> str:
        others = listing(list(storage.evaluation_names))
        choice = others and f" For one of {others}, {self._how_to_choose}."
        return (
            f"{self._reader} reads the metric {self.metric!r}, which nothing has logged. Return it "
            f"from an EvalHook.{choice}{suggestion(self.metric, storage)}"
        )


def _may_still_come(trainer: TrainerLike) -> bool:
    """The user's own code may log anything at any time. An evaluation shows what it gives."""
    hooks = trainer.run_state.hooks
    if trainer.has_own_step or any(map(is_users_hook, hooks)):
        return True
    if TOTAL_LOSS not in trainer.run_state.metrics.histories:  # Every update so far was skipped.
        return True
    return not all(hook.has_results for hook in hooks.of_kind(EvalHook))
