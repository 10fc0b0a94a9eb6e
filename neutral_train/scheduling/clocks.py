"""Clocks for the neutral schedules. A backend supplies the clocks of native schedulers."""

import math
import sys
from collections.abc import Sequence

from neutral_train.backend.contracts import Clock
from neutral_train.schedules import Plateau, Schedule


class ScheduleClock(Clock):
    def __init__(self, schedule: Schedule, base_rates: Sequence[float]) -> None:
        self._given, self.base_rates, self._count = schedule, list(base_rates), 0
        self.fit_to_run(None)

    def fit_to_run(self, length: int | None) -> None:
        self.lacks_length = length is None and self._given.takes_run_length
        # Until a Trainer says how long its run is, the rate stays at its start.
        self._schedule = self._given.for_run(sys.maxsize if length is None else max(length, 1))

    def rates(self) -> list[float]:
        return [self._schedule.rate(base, self._count) for base in self.base_rates]

    def advance(self, metric: float | None) -> None:
        self._count += 1

    def rewind(self) -> None:
        self._count = 0


class PlateauClock(Clock):
    needs_metric = True
    _rates: list[float]
    _cooldown_left: int

    def __init__(self, plateau: Plateau, base_rates: Sequence[float]) -> None:
        self._plateau = plateau
        self._sign = 1.0 if plateau.mode == "min" else -1.0
        self.base_rates = list(base_rates)
        self.rewind()

    def rates(self) -> list[float]:
        return self._rates

    def advance(self, metric: float | None) -> None:
        if metric is None:
            return
        if self._improves(metric):
            self._best, self._num_bad = metric, 0
        else:
            self._num_bad += 1
        if self._cooldown_left:
            self._cooldown_left, self._num_bad = self._cooldown_left - 1, 0
        if self._num_bad > self._plateau.patience:
            self._rates = [self._reduced(rate) for rate in self._rates]
            self._cooldown_left, self._num_bad = self._plateau.cooldown, 0

    def _improves(self, metric: float) -> bool:
        margin = self._sign * self._plateau.threshold
        relative = self._plateau.threshold_mode == "rel"
        bar = self._best * (1 - margin) if relative else self._best - margin
        return self._sign * metric < self._sign * bar

    def _reduced(self, rate: float) -> float:
        lower = max(rate * self._plateau.factor, self._plateau.min_lr)
        return lower if rate - lower > self._plateau.eps else rate

    def rewind(self) -> None:
        self._rates = self.base_rates
        self._best = self._sign * math.inf
        self._num_bad = self._cooldown_left = 0


class GradualClock(Clock):
    """Rises to `multiplier` times the base, then starts `after`."""

    def __init__(self, multiplier: float, length: int, after: Clock) -> None:
        self._multiplier = multiplier
        self._length = length
        self._after = after
        self.base_rates = after.base_rates
        self.needs_metric = after.needs_metric
        self.lacks_length = after.lacks_length
        self.count = 0

    def fit_to_run(self, length: int | None) -> None:
        self._after.fit_to_run(None if length is None else length - self._length)
        self.lacks_length = self._after.lacks_length

    def rates(self) -> list[float]:
        if self.count >= self._length:
            return [self._multiplier * rate for rate in self._after.rates()]
        done = self.count / self._length
        factor = done if self._multiplier == 1 else 1 + (self._multiplier - 1) * done
        return [factor * base for base in self.base_rates]

    def advance(self, metric: float | None) -> None:
        if self.count >= self._length:
            self._after.advance(metric)
        self.count += 1

    def rewind(self) -> None:
        self.count = 0
        self._after.rewind()
