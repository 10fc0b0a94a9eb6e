"""Warmup around any schedule: PyTorch's, MXNet's, GluonCV's or one from `nt.schedules`."""

from typing import Any

from neutral_train.backend.contracts import Clock
from neutral_train.errors import UsageError
from neutral_train.schedules import Schedule
from neutral_train.scheduling.clocks import GradualClock
from neutral_train.scheduling.rate_driver import RateDriver, clock_for, rates_of
from neutral_train.utils.checks import (
    BadArgument,
    check_bool,
    check_choice,
    check_int,
    check_number,
)

__all__ = ["GradualWarmupScheduler", "LRWarmupScheduler"]


class LRWarmupScheduler(RateDriver):
    """Warms the rate up while the wrapped schedule's clock runs.

    With a = t / warmup_t, f = warmup_factor and r(t) the rate without warmup, the rate while
    t < warmup_t is, by `warmup_mode`:

    - "fix": (1 - a) * warmup_init_lr + a * base
    - "factor": r(t) * ((1 - a) * f + a)
    - "auto": (1 - a) * f * base + a * r(warmup_t)

    Outside a Trainer, call `iter_update()` after each update and `epoch_update()` after each epoch.

    Args:
        torch_scheduler: The schedule to wrap: None, a framework's own, or one from `nt.schedules`.
        by_epoch: Whether that schedule counts epochs or updates.
        epoch_len: Updates in an epoch. Only "auto" needs it, where the two units differ.
        warmup_t: The length of the warmup. 0 is none.
        warmup_by_epoch: Whether `warmup_t` counts epochs or updates.
        warmup_mode: "fix", "factor" or "auto", as above.
        warmup_init_lr: The first rate, for "fix".
        warmup_factor: The first rate as a share, for "factor" and "auto".
        optimizer: Whose rates to set, unless the wrapped scheduler knows its own.

    >>> import neutral_train as nt
    >>> warmup = LRWarmupScheduler(None, warmup_t=4, warmup_init_lr=0, optimizer=nt.optim.SGD(2.0))
    >>> warmup.iter_update()
    >>> warmup.get_last_lr()
    [0.5]
    """

    chooses_unit = False  # The Trainer was given no `by_epoch`.
    _run_length: tuple[int | None, int | None] = (None, None)  # In epochs and in updates.

    def __init__(
        self,
        torch_scheduler: Any,
        by_epoch: bool = True,
        epoch_len: int | None = None,
        warmup_t: int = 0,
        warmup_by_epoch: bool = False,
        warmup_mode: str = "fix",
        warmup_init_lr: float | None = None,
        warmup_factor: float | None = None,
        *,
        optimizer: Any = None,
    ) -> None:
        self.torch_scheduler = torch_scheduler
        self.by_epoch = check_bool("by_epoch", by_epoch)
        self.epoch_len = None if epoch_len is None else check_int("epoch_len", epoch_len, 1)
        self.warmup_t = check_int("warmup_t", warmup_t)
        self.warmup_by_epoch = check_bool("warmup_by_epoch", warmup_by_epoch)
        self.warmup_mode = check_choice("warmup_mode", warmup_mode, ("fix", "factor", "auto"))
        self.warmup_init_lr = self._check_start("warmup_init_lr", warmup_init_lr, ("fix",))
        self.warmup_factor = self._check_start("warmup_factor", warmup_factor, ("factor", "auto"))
        self.last_iter = 0
        self.last_epoch = 0
        if optimizer is None:
            optimizer = getattr(torch_scheduler, "optimizer", None)
        self._attach(rates_of(optimizer))

    def _check_start(self, name: str, value: float | None, modes: tuple[str, ...]) -> float:
        if value is None and self.warmup_t and self.warmup_mode in modes:
            raise BadArgument(f"warmup_mode={self.warmup_mode!r} needs {name}, such as 0.", name)
        return check_number(name, 0 if value is None else value)

    def _wrapped_schedule(self) -> Any:
        return self.torch_scheduler

    def _new_clock(self) -> Clock:
        if isinstance(self.torch_scheduler, GradualWarmupScheduler):
            self.torch_scheduler._attach(self._target or self.torch_scheduler._target)
            clock: Clock = self.torch_scheduler._clock
        else:
            clock = clock_for(self.torch_scheduler, self._target)
        self._look_past_warmup(clock)
        return clock

    def _fit_to_run(self, epochs: int | None, updates: int | None) -> None:
        was, self._run_length = self._run_length, (epochs, updates)
        schedule = getattr(self.torch_scheduler, "after_scheduler", self.torch_scheduler)
        if was != self._run_length and isinstance(schedule, Schedule) and schedule.takes_run_length:
            self._clock.rewind()
            self._look_past_warmup(self._clock)
            for _ in range(self._num_steps):
                self._clock.advance(None)
            self._write()

    def _look_past_warmup(self, clock: Clock) -> None:
        clock.fit_to_run(self._run_length[0 if self.by_epoch else 1])
        self._rates_after_warmup = None
        if self.warmup_t and self.warmup_mode == "auto" and not clock.needs_metric:
            for _ in range(self._warmup_in_schedule_steps()):
                clock.advance(None)
            self._rates_after_warmup = clock.rates()
            clock.rewind()

    def _start_in_unit(self, by_epoch: bool) -> None:
        if by_epoch != self.by_epoch:
            self.by_epoch = by_epoch
            self._clock.rewind()
            self._look_past_warmup(self._clock)

    def count_updates(self) -> None:
        """From now on, let a plateau schedule take its metric after each update."""
        self.by_epoch, self._num_steps = False, self.last_iter

    @property
    def needs_metric(self) -> bool:
        """Whether the schedule is a plateau, whose updates take a metric."""
        return self._clock.needs_metric

    @property
    def _is_warming_up(self) -> bool:
        return (self.last_epoch if self.warmup_by_epoch else self.last_iter) < self.warmup_t

    def _warmup_in_schedule_steps(self) -> int:
        if self.by_epoch == self.warmup_by_epoch:
            return self.warmup_t
        if self.epoch_len is None:
            raise UsageError(
                "warmup_mode='auto' needs the length of an epoch when the schedule and the warmup "
                "count in different units. Give epoch_len or a loader with a length, or use "
                "warmup_mode='factor'."
            )
        return self.warmup_t // self.epoch_len if self.by_epoch else self.warmup_t * self.epoch_len

    def get_last_lr(self) -> list[float]:
        regular = self._clock.rates()
        t = self.last_epoch if self.warmup_by_epoch else self.last_iter
        if t >= self.warmup_t:
            return regular
        a, bases = t / self.warmup_t, self._clock.base_rates
        if self.warmup_mode == "fix":
            return [(1 - a) * self.warmup_init_lr + a * base for base in bases]
        if self.warmup_mode == "factor":
            return [rate * ((1 - a) * self.warmup_factor + a) for rate in regular]
        # A plateau's future is unknown, so its present rate stands in.
        ends = zip(bases, self._rates_after_warmup or regular, strict=True)
        return [(1 - a) * self.warmup_factor * base + a * end for base, end in ends]

    def iter_update(self, metric: float | None = None) -> None:
        """Count an update. `metric` is a new value for a plateau schedule by updates."""
        metric = None if self._is_warming_up else metric  # A plateau keeps its patience for later.
        self.last_iter += 1
        if not self.by_epoch:
            self._advance(metric)
        if not self.by_epoch or self.last_iter <= self.warmup_t:
            self._write()

    def epoch_update(self, metric: float | None = None) -> None:
        """Count an epoch. `metric` is a new value for a plateau schedule by epochs."""
        metric = None if self._is_warming_up else metric
        self.last_epoch += 1
        if self.by_epoch:
            self._advance(metric)
        self._write()

    def _rates_to_hand_over(self) -> list[float]:
        if isinstance(self.torch_scheduler, GradualWarmupScheduler):
            return self.torch_scheduler._rates_to_hand_over()
        return self._clock.rates()

    def state_dict(self) -> dict[str, Any]:
        """Return the position, but no setting."""
        counts = {"last_iter": self.last_iter, "last_epoch": self.last_epoch}
        unit = {"by_epoch": self.by_epoch, "kind": type(self.torch_scheduler).__name__}
        return {**counts, **unit, **self._state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a `state` that `state_dict` returned."""
        kind = type(self.torch_scheduler).__name__
        if self.chooses_unit and state.get("kind", kind) == kind:
            self._start_in_unit(state.get("by_epoch", True))
        self.last_iter, self.last_epoch = state["last_iter"], state["last_epoch"]
        self._replay(self.last_epoch if self.by_epoch else self.last_iter, state)


class GradualWarmupScheduler(RateDriver):
    """Rises linearly from the base rate to `multiplier` times it, at epoch `total_epoch`.

    With a multiplier of 1 it rises from 0 to the base. From `total_epoch` on, the rate is
    `multiplier` times that of `after_scheduler`, whose clock starts then.

    Args:
        optimizer: Whose rates to set: a framework's own, or a spec from `nt.optim`.
        multiplier: At least 1.
        total_epoch: The number of `step` calls that the warmup lasts.
        after_scheduler: The schedule that follows. None keeps the rate.
    """

    _clock: GradualClock

    def __init__(
        self, optimizer: Any, multiplier: float, total_epoch: int, after_scheduler: Any = None
    ) -> None:
        self.multiplier = check_number("multiplier", multiplier, 1)
        self.total_epoch = check_int("total_epoch", total_epoch)
        self.after_scheduler = after_scheduler
        self._attach(rates_of(optimizer))

    def _wrapped_schedule(self) -> Any:
        return self.after_scheduler

    def _new_clock(self) -> GradualClock:
        after = clock_for(self.after_scheduler, self._target)
        return GradualClock(self.multiplier, self.total_epoch, after)

    @property
    def last_epoch(self) -> int:
        """The number of steps so far."""
        return self._clock.count

    def get_last_lr(self) -> list[float]:
        return self._clock.rates()

    def _rates_to_hand_over(self) -> list[float]:
        warming = self.last_epoch < self.total_epoch
        return self._clock.base_rates if warming else self._clock.rates()

    def step(self, epoch: int | None = None, metrics: float | None = None) -> None:
        """Move on one epoch, or to `epoch`. `metrics` is for a plateau schedule."""
        target = self.last_epoch + 1 if epoch is None else check_int("epoch", epoch)
        if target < self.last_epoch:
            self._replay(target, self._state())
        while self.last_epoch < target:
            self._advance(metrics if self.last_epoch == target - 1 else None)
        self._write()

    def state_dict(self) -> dict[str, Any]:
        """Return the position, but no setting."""
        return {"last_epoch": self.last_epoch, **self._state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a `state` that `state_dict` returned."""
        self._replay(state["last_epoch"], state)
