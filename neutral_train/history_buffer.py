"""A series of numbers with a moving and a global average."""

from collections import deque
from typing import Any

from neutral_train.errors import UsageError
from neutral_train.utils.checks import check_int

__all__ = ["HistoryBuffer"]


class HistoryBuffer:
    """Keeps the last `window_size` values, and the sum and count of all of them.

    >>> losses = HistoryBuffer(window_size=2)
    >>> for value in (6, 2, 4):
    ...     losses.update(value)
    >>> losses.latest, losses.avg, losses.global_avg
    (4.0, 3.0, 4.0)
    """

    def __init__(self, window_size: int = 20) -> None:
        self._window: deque[float] = deque(maxlen=check_int("window_size", window_size, 1))
        self._count = 0
        self._sum = 0.0

    def update(self, value: float) -> None:
        value = float(value)
        self._window.append(value)
        self._count += 1
        self._sum += value

    @property
    def latest(self) -> float:
        self._require_values()
        return self._window[-1]

    @property
    def avg(self) -> float:
        """The mean of the window."""
        self._require_values()
        return sum(self._window) / len(self._window)

    @property
    def global_avg(self) -> float:
        self._require_values()
        return self._sum / self._count

    @property
    def global_sum(self) -> float:
        return self._sum

    def state_dict(self) -> dict[str, Any]:
        return {"window": list(self._window), "count": self._count, "sum": self._sum}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._window = deque(state["window"], maxlen=self._window.maxlen)
        self._count, self._sum = state["count"], state["sum"]

    def _require_values(self) -> None:
        if not self._count:
            raise UsageError("This HistoryBuffer is empty: call update(value) before reading it.")
