"""The metrics of a run."""

from typing import Any

from neutral_train.backend.values import to_float
from neutral_train.history_buffer import HistoryBuffer
from neutral_train.utils.checks import check_int, suggestion


class MetricStorage(dict[str, HistoryBuffer]):
    """Maps each metric's name to its `HistoryBuffer`.

    Removing a metric, say with `clear`, starts its averages again. Its last value is still logged.

    Args:
        window_size: How many of a metric's last values its smoothed value is the mean of.

    Attributes:
        histories: Like the dict itself, with the metrics that have been removed.
        latest_iter: The iteration of each metric's last value.
        loss_names, evaluation_names: The names that the step and the evaluations have logged.

    >>> storage = MetricStorage()
    >>> storage.update(0, loss=4.0)
    >>> storage.update(1, loss=2.0)
    >>> storage.update(1, smooth=False, accuracy=0.5)
    >>> storage.values_maybe_smooth
    {'loss': (1, 3.0), 'accuracy': (1, 0.5)}
    """

    def __init__(self, window_size: int = 20) -> None:
        super().__init__()
        self._window_size = check_int("window_size", window_size, 1)
        self._smooth: dict[str, bool] = {}
        self.latest_iter: dict[str, int] = {}
        self.loss_names: dict[str, None] = {}  # An ordered set.
        self.evaluation_names: dict[str, None] = {}
        # What a hook removes may not have been logged or judged yet, so these outlast `clear`.
        self.histories: dict[str, HistoryBuffer] = {}
        self._num_earlier: dict[str, int] = {}  # Values in the histories before that one.
        self.journal: list[tuple[str, float, int, bool]] | None = None  # Of `record`'s calls.

    def update(  # type: ignore[override]
        self, iter: int | None = None, smooth: bool = True, **values: Any
    ) -> None:
        """Record each of `values`.

        Args:
            iter: The step that they belong to. None is one past each metric's last.
            smooth: Report the mean of the last values, not the latest one.
        """
        numbers = {name: to_float(name, value) for name, value in values.items()}
        for name, number in numbers.items():
            at = self.latest_iter.get(name, -1) + 1 if iter is None else int(iter)
            self.record(name, number, at, smooth)

    def record(self, name: str, value: float, iter: int, smooth: bool = True) -> None:
        """Like `update(iter, smooth, name=value)`, for a float and for any name."""
        history = self.get(name)
        if history is None:
            self._num_earlier[name] = self.num_recorded(name)
            history = self[name] = HistoryBuffer(self._window_size)
        history.update(value)
        self.histories[name] = history
        self._smooth[name] = smooth
        self.latest_iter[name] = iter
        if self.journal is not None:
            self.journal.append((name, value, iter, smooth))

    def num_recorded(self, name: str) -> int:
        """Count the values that `name` has ever had. It tells a reader whether one is new."""
        history = self.histories.get(name)
        return 0 if history is None else self._num_earlier.get(name, 0) + history._count

    def __missing__(self, name: str) -> HistoryBuffer:
        raise KeyError(f"No metric {name!r} has been logged.{suggestion(name, self)}")

    @property
    def values_maybe_smooth(self) -> dict[str, tuple[int, float]]:
        """Map each name to (iteration, value): the window's mean if smoothed, else the latest."""
        return {name: point for name, point in self.last_points().items() if name in self}

    def last_points(self, smooth: bool = True) -> dict[str, tuple[int, float]]:
        """Like `values_maybe_smooth`, with the metrics that have been removed.

        Args:
            smooth: False gives each metric's latest value.
        """
        return {
            name: (self.latest_iter[name], h.avg if smooth and self._smooth[name] else h.latest)
            for name, h in self.histories.items()
        }

    def state_dict(self) -> dict[str, Any]:
        """Return every history."""
        return {
            name: {
                "iter": self.latest_iter[name],
                "smooth": self._smooth[name],
                "is_loss": name in self.loss_names,
                "is_evaluation": name in self.evaluation_names,
                "is_removed": self.get(name) is not history,
                "num_earlier": self._num_earlier.get(name, 0),
                **history.state_dict(),
            }
            for name, history in self.histories.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a `state` that `state_dict` returned."""
        self.clear()
        self._smooth = {name: entry["smooth"] for name, entry in state.items()}
        self.latest_iter = {name: entry["iter"] for name, entry in state.items()}
        self.loss_names = dict.fromkeys(name for name in state if state[name]["is_loss"])
        self.evaluation_names = dict.fromkeys(n for n in state if state[n]["is_evaluation"])
        self._num_earlier = {name: entry.get("num_earlier", 0) for name, entry in state.items()}
        self.histories = {name: HistoryBuffer(self._window_size) for name in state}
        for name, entry in state.items():
            self.histories[name].load_state_dict(entry)
            if not entry.get("is_removed"):
                self[name] = self.histories[name]
