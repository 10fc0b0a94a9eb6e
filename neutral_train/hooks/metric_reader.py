"""Follows a metric that is logged only now and then."""

import logging
from typing import TYPE_CHECKING

from neutral_train.engine.metric_storage import MetricStorage
from neutral_train.engine.objective import TOTAL_LOSS
from neutral_train.errors import UsageError
from neutral_train.hooks.eval_hook import EvalHook
from neutral_train.utils.checks import listing, suggestion

if TYPE_CHECKING:
    from neutral_train.trainer import Trainer

_log = logging.getLogger("neutral_train")


class MetricReader:
    """Hands out each logged value of one metric once."""

    def __init__(self, metric: str, reader: str, how_to_choose: str = "pass its name") -> None:
        self.metric = metric
        self.num_seen = 0
        self._reader, self._how_to_choose = reader, how_to_choose
        self._warned = False

    def take(self, trainer: "Trainer") -> float | None:
        """Return the latest value if it is new, else None."""
        storage = trainer.metric_storage
        if not (count := storage._num_recorded(self.metric)):
            if trainer._ranks.rank == 0 and not _may_still_come(trainer):
                raise UsageError(self._never_logged(storage))
            if storage._evaluation_names:  # An evaluation has run, and did not give it.
                self.warn_if_never_logged(storage)
            return None
        if count == self.num_seen:
            return None
        self.num_seen = count
        return storage._histories[self.metric].latest

    def warn_if_never_logged(self, storage: MetricStorage) -> None:
        if not storage._num_recorded(self.metric) and not self._warned:
            self._warned = True
            _log.warning("%s", self._never_logged(storage))

    def _never_logged(self, storage: MetricStorage) -> str:
        others = listing(list(storage._evaluation_names))
        choice = others and f" For one of {others}, {self._how_to_choose}."
        return (
            f"{self._reader} reads the metric {self.metric!r}, which nothing has logged. Return it "
            f"from an EvalHook.{choice}{suggestion(self.metric, storage)}"
        )


def _may_still_come(trainer: "Trainer") -> bool:
    """The user's own code may log anything at any time. An evaluation shows what it gives."""
    hooks = trainer._hooks
    if trainer._has_own_step or any(hook._is_users for hook in hooks):
        return True
    if TOTAL_LOSS not in trainer.metric_storage._histories:  # Every update so far was skipped.
        return True
    return not all(hook._has_results for hook in hooks.of_kind(EvalHook))
