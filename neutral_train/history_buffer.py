"""A series of numbers with a moving and a global average."""

from collections import deque
from typing import Any

from neutral_train.errors import UsageError
from neutral_train.utils.checks import check_int

__all__ = ["HistoryBuffer"]


class HistoryBuffer:
    """A series of numbers, such as a loss, with a moving and a global average.

    It keeps the last `window_size` values, and the sum and count of all of them. Reading `latest`,
    `avg` or `global_avg` of an empty buffer raises `UsageError`.

    Args:
        window_size: How many of the latest values `avg` covers.

    Example:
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
        """Append a value.

        Args:
            value: Anything that `float` accepts.
        """
        value = float(value)
        self._window.append(value)
        self._count += 1
        self._sum += value

    @property
    def latest(self) -> float:
        """The last value."""
        self._require_values()
        return self._window[-1]

    @property
    def avg(self) -> float:
        """The mean of the last `window_size` values."""
        self._require_values()
        return sum(self._window) / len(self._window)

    @property
    def global_avg(self) -> float:
        """The mean of all values."""
        self._require_values()
        return self._sum / self._count

    @property
    def global_sum(self) -> float:
        """The sum of all values. 0 while the buffer is empty."""
        return self._sum

    def state_dict(self) -> dict[str, Any]:
        """Return the buffer's contents, as a dict with "window", "count" and "sum"."""
        return {"window": list(self._window), "count": self._count, "sum": self._sum}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replace the buffer's contents. Its own `window_size` stays.

        Args:
            state: What `state_dict` returned.
        """
        self._window = deque(state["window"], maxlen=self._window.maxlen)
        self._count, self._sum = state["count"], state["sum"]

    def _require_values(self) -> None:
        if not self._count:
            raise UsageError("This HistoryBuffer is empty: call update(value) before reading it.")
