"""Connects a clock to an optimizer: the common part of the two warmup schedulers."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from neutral_train.backend.contracts import Clock, Rates
from neutral_train.backend.helpers import ListedRates
from neutral_train.backend.registry import backend_of
from neutral_train.backend.values import to_float
from neutral_train.errors import UsageError
from neutral_train.optim import OptimizerSpec
from neutral_train.schedules import Constant, Plateau, Schedule
from neutral_train.scheduling.clocks import PlateauClock, ScheduleClock
from neutral_train.utils.checks import type_name


class _History(NamedTuple):
    """What an optimizer's next scheduler must know of the last. None of it holds the optimizer."""

    written: list[float]
    base_rates: list[float]
    next_rates: list[float]  # Without warmup.
    clocks: list[Clock]  # Of every run that has moved the rate.


_histories: WeakKeyDictionary[Any, _History] = WeakKeyDictionary()


def rates_of(optimizer: object) -> Rates | None:
    if optimizer is None or isinstance(optimizer, Rates):
        return optimizer
    if isinstance(optimizer, OptimizerSpec):
        return ListedRates(None, [optimizer.lr])
    backend = backend_of(optimizer)
    if backend is None:
        raise UsageError(f"Expected an optimizer, but got {type_name(optimizer)}.")
    return backend.rates(optimizer)


def clock_for(scheduler: object, rates: Rates | None) -> Clock:
    if scheduler is None or isinstance(scheduler, (Schedule, Plateau)):
        base_rates = [1.0] if rates is None else rates.get_rates()
        if isinstance(scheduler, Plateau):
            return PlateauClock(scheduler, base_rates)
        return ScheduleClock(Constant() if scheduler is None else scheduler, base_rates)
    backend = backend_of(scheduler)
    if backend is None:
        raise UsageError(
            "A scheduler must be None, one of the framework's own or an instance from "
            f"nt.schedules, not {type_name(scheduler)}."
        )
    return backend.clock(scheduler, rates)


class RateDriver(ABC):
    """Writes a clock's rates to an optimizer, and restores the clock by replaying it."""

    _clock: Clock
    _target: Rates | None = None

    @abstractmethod
    def _new_clock(self) -> Clock: ...

    @abstractmethod
    def _wrapped_schedule(self) -> Any: ...

    @abstractmethod
    def get_last_lr(self) -> list[float]:
        """Return the rates of the next update, one for each group of parameters."""

    @property
    def optimizer(self) -> Any:
        return None if self._target is None else self._target.native

    def _attach(self, target: Rates | None) -> None:
        if target is not None and self.optimizer is not None:
            if target.native is not self.optimizer:
                raise UsageError(
                    f"This {type(self).__name__} was made for another optimizer. Build it on the "
                    "optimizer that you train with."
                )
            return
        self._target = target
        self._num_steps = 0
        self._metrics: dict[int, float] = {}
        self._earlier_clocks: list[Clock] = []
        if self.optimizer is not None and self.optimizer in _histories:
            self._take_over(_histories[self.optimizer])
        self._clock = self._new_clock()
        self._write(force=True)

    def _take_over(self, history: _History) -> None:
        """Handle an optimizer that another Trainer in this process has used."""
        if self._target is None or self._differs_from(history.written):  # It was set by hand.
            return
        # A schedule that is not tied to the optimizer starts over, from the same base rates.
        schedule = self._wrapped_schedule()
        starts_over = schedule is not None and not hasattr(schedule, "optimizer")
        self._target.set_rates(history.base_rates if starts_over else history.next_rates)
        self._earlier_clocks = list(history.clocks)

    def _rates_to_hand_over(self) -> list[float]:
        return self._clock.rates()

    def _check_length(self) -> None:
        if self._clock.lacks_length:
            raise UsageError(
                "The schedule has no length, and cannot take the run's: it is outside a Trainer, "
                "or the data has no length. Give it one, or set the limit in its unit."
            )

    def _advance(self, metric: object) -> None:
        self._check_length()
        if metric is not None and self._clock.needs_metric:
            self._metrics[self._num_steps] = to_float("metric", metric)
        self._clock.advance(self._metrics.get(self._num_steps))
        self._num_steps += 1

    def _write(self, force: bool = False) -> None:
        """Only a change is written, so a rate that a hook sets lasts until the schedule moves."""
        rates = self.get_last_lr()
        if force or rates != self._written:
            self._written: list[float] = rates
            if self._target is not None:
                self._target.set_rates(rates)
        if self._target is not None and self._target.native is not None:
            clocks = self._earlier_clocks + ([self._clock] if self._num_steps else [])
            _histories[self._target.native] = _History(
                self._written, self._clock.base_rates, self._rates_to_hand_over(), clocks
            )

    def _differs_from(self, written: list[float]) -> bool:
        if self._target is None or self._target.attached_scheduler() is not None:
            return False
        pairs = zip(self._target.get_rates(), written, strict=False)
        # An optimizer may store its rate in float32.
        return any(abs(actual - rate) > 1e-6 * rate + 1e-30 for actual, rate in pairs)

    def _state(self) -> dict[str, Any]:
        by_hand = self._differs_from(self._written)
        return {
            "metrics": [list(reading) for reading in self._metrics.items()],
            "rates_set_by_hand": self._target.get_rates() if self._target and by_hand else None,
            "num_earlier_runs": len(self._earlier_clocks),
        }

    def _replay(self, num_steps: int, state: dict[str, Any]) -> None:
        """Replaying, not loading, means that a schedule's new settings apply after a resume."""
        self._clock.rewind()
        position = state["num_earlier_runs"]
        if self._target is not None and position < len(self._earlier_clocks):
            # The run being resumed is one that has already moved this very optimizer's rate.
            origin = self._earlier_clocks[position]
            del self._earlier_clocks[position:]
            origin.rewind()
            self._target.set_rates(origin.rates())
            is_attached = self._target.attached_scheduler() is not None
            self._clock = origin if is_attached else self._new_clock()
        self._metrics = dict(state["metrics"])
        for step in range(num_steps):
            self._clock.advance(self._metrics.get(step))
        self._num_steps = num_steps
        self._write(force=True)
        if self._target is not None and state["rates_set_by_hand"] is not None:
            self._target.set_rates(state["rates_set_by_hand"])
