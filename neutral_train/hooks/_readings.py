"""Follows a metric that is logged only now and then."""

import logging

from neutral_train._checks import listing, suggestion
from neutral_train._metrics import MetricStorage

_log = logging.getLogger("neutral_train")


class Readings:
    """Hands out each logged value of one metric once."""

    def __init__(self, metric: str, reader: str, how_to_choose: str = "pass its name") -> None:
        self.metric = metric
        self.num_seen = 0
        self._reader, self._how_to_choose = reader, how_to_choose
        self._warned = False

    def take(self, storage: MetricStorage) -> float | None:
        """Return the latest value if it is new, else None."""
        if self.metric not in storage:
            if storage._evaluation_names:  # An evaluation has run, and did not give it.
                self.warn_if_never_logged(storage)
            return None
        history = storage[self.metric]
        if history._count == self.num_seen:
            return None
        self.num_seen = history._count
        return history.latest

    def warn_if_never_logged(self, storage: MetricStorage) -> None:
        if self.metric not in storage and not self._warned:
            self._warned = True
            others = listing(list(storage._evaluation_names))
            choice = others and f" For one of {others}, {self._how_to_choose}."
            _log.warning(
                "%s reads the metric %r, which nothing has logged. Return it from an EvalHook.%s%s",
                *(self._reader, self.metric, choice, suggestion(self.metric, storage)),
            )
