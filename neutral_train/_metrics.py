"""The metrics of a run."""

from typing import Any

from neutral_train._checks import check_int, suggestion
from neutral_train.backend._convert import to_float
from neutral_train.history_buffer import HistoryBuffer


class MetricStorage(dict[str, HistoryBuffer]):
    """Maps each metric's name to its `HistoryBuffer`.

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
        self._latest_iter: dict[str, int] = {}
        self._loss_names: dict[str, None] = {}  # An ordered set.
        self._evaluation_names: dict[str, None] = {}

    def update(  # type: ignore[override]
        self, iter: int | None = None, smooth: bool = True, **values: Any
    ) -> None:
        """Record `values` at `iter`, or at one past each metric's last iteration."""
        numbers = {name: to_float(name, value) for name, value in values.items()}
        for name, number in numbers.items():
            at = self._latest_iter.get(name, -1) + 1 if iter is None else int(iter)
            self._record(name, number, at, smooth)

    def _record(self, name: str, value: float, iter: int, smooth: bool = True) -> None:
        history = self.get(name)
        if history is None:
            history = self[name] = HistoryBuffer(self._window_size)
        history.update(value)
        self._smooth[name] = smooth
        self._latest_iter[name] = iter

    def __missing__(self, name: str) -> HistoryBuffer:
        raise KeyError(f"No metric {name!r} has been logged.{suggestion(name, self)}")

    @property
    def values_maybe_smooth(self) -> dict[str, tuple[int, float]]:
        """Map each name to (iteration, value): the window's mean if smoothed, else the latest."""
        return {
            name: (at, self[name].avg if self._smooth[name] else self[name].latest)
            for name, at in self._latest_iter.items()
            if name in self
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            name: {
                "iter": at,
                "smooth": self._smooth[name],
                "is_loss": name in self._loss_names,
                "is_evaluation": name in self._evaluation_names,
                **self[name].state_dict(),
            }
            for name, at in self._latest_iter.items()
            if name in self
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.clear()
        self._smooth = {name: entry["smooth"] for name, entry in state.items()}
        self._latest_iter = {name: entry["iter"] for name, entry in state.items()}
        self._loss_names = dict.fromkeys(name for name in state if state[name]["is_loss"])
        self._evaluation_names = dict.fromkeys(n for n in state if state[n]["is_evaluation"])
        for name, entry in state.items():
            self[name] = HistoryBuffer(self._window_size)
            self[name].load_state_dict(entry)
