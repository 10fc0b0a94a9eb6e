"""Learning-rate schedules for any backend. Pass one to the Trainer as `lr_scheduler`.

A schedule is a pure function `rate(base, t)` of a parameter group's base learning rate and a count
`t` of completed epochs or updates. The Trainer's `by_epoch` says which. `Plateau` alone depends on
a metric instead.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

from neutral_train.errors import UsageError
from neutral_train.utils.checks import BadArgument, check_choice, check_int, check_number

__all__ = [
    "Constant",
    "Cosine",
    "Exponential",
    "MultiStep",
    "Plateau",
    "Polynomial",
    "Schedule",
    "Step",
]


class Schedule(ABC):
    """The base class of schedules. Subclass it and write `rate` for one of your own.

    Example:
        >>> class InverseTime(Schedule):
        ...     def rate(self, base, t):
        ...         return base / (1 + t)
        >>> InverseTime().rate(1.0, 3)
        0.25
    """

    @abstractmethod
    def rate(self, base: float, t: int) -> float:
        """Compute a learning rate. It must depend on the arguments alone: a resume replays it.

        Args:
            base: The parameter group's learning rate, as the optimizer was given it.
            t: The number of completed epochs or updates, from 0.

        Returns:
            The learning rate for the next epoch or update.
        """

    def for_run(self, length: int) -> "Schedule":
        """Return the schedule for a run. One that has no length of its own takes the run's.

        Args:
            length: The run's epochs or updates, whichever the schedule counts.
        """
        return self

    @property
    def takes_run_length(self) -> bool:
        """Whether `for_run` gives another schedule."""
        return self.for_run(1) is not self


def _known(length: int | None, name: str) -> int:
    if length is None:
        raise UsageError(f"This schedule has no length, and no run to take it from. Give {name}.")
    return length


@dataclass(frozen=True)
class Constant(Schedule):
    """Keeps the learning rate as it is: `lr = base`."""

    def rate(self, base: float, t: int) -> float:
        return base


@dataclass(frozen=True)
class Step(Schedule):
    """Decays the learning rate at regular intervals, as PyTorch's `StepLR`::

        lr = base * gamma ** (t // step_size)

    Args:
        step_size: The number of epochs or updates between decays.
        gamma: The factor of each decay.

    Example:
        >>> [Step(2, 0.5).rate(1.0, t) for t in range(5)]
        [1.0, 1.0, 0.5, 0.5, 0.25]
    """

    step_size: int
    gamma: float = 0.1

    def __post_init__(self) -> None:
        check_int("step_size", self.step_size, 1)
        check_number("gamma", self.gamma)

    def rate(self, base: float, t: int) -> float:
        return base * self.gamma ** (t // self.step_size)


@dataclass(frozen=True)
class MultiStep(Schedule):
    """Decays the learning rate at given counts, as PyTorch's `MultiStepLR`::

        lr = base * gamma ** (the number of milestones <= t)

    Args:
        milestones: The counts of epochs or updates at which it decays. A repeat decays it again.
        gamma: The factor of each decay.

    Example:
        >>> [MultiStep([1, 3], 0.5).rate(1.0, t) for t in range(5)]
        [1.0, 0.5, 0.5, 0.25, 0.25]
    """

    milestones: Sequence[int]
    gamma: float = 0.1

    def __post_init__(self) -> None:
        if isinstance(self.milestones, str) or not hasattr(self.milestones, "__iter__"):
            message = f"milestones must be a list such as [30, 60], not {self.milestones!r}."
            raise BadArgument(message, "milestones")
        milestones = tuple(check_int("milestones", count) for count in self.milestones)
        object.__setattr__(self, "milestones", milestones)
        check_number("gamma", self.gamma)

    def rate(self, base: float, t: int) -> float:
        return base * self.gamma ** sum(t >= milestone for milestone in self.milestones)


@dataclass(frozen=True)
class Cosine(Schedule):
    """Cosine annealing, as PyTorch's `CosineAnnealingLR`. It rises again after `t_max`::

        lr = eta_min + (base - eta_min) * (1 + cos(pi * t / t_max)) / 2

    Args:
        t_max: The number of epochs or updates until the rate reaches `eta_min`. None takes the
            run's.
        eta_min: The learning rate at `t_max`.

    Example:
        >>> [round(Cosine(4).rate(1.0, t), 2) for t in range(5)]
        [1.0, 0.85, 0.5, 0.15, 0.0]
    """

    t_max: int | None = None
    eta_min: float = 0.0

    def __post_init__(self) -> None:
        if self.t_max is not None:
            check_int("t_max", self.t_max, 1)
        check_number("eta_min", self.eta_min)

    def rate(self, base: float, t: int) -> float:
        angle = math.pi * t / _known(self.t_max, "t_max")
        return self.eta_min + (base - self.eta_min) * (1 + math.cos(angle)) / 2

    def for_run(self, length: int) -> Schedule:
        return self if self.t_max else replace(self, t_max=length)


@dataclass(frozen=True)
class Polynomial(Schedule):
    """Polynomial decay, as PyTorch's `PolynomialLR` with a floor::

        lr = eta_min + (base - eta_min) * (1 - min(t, total_iters) / total_iters) ** power

    Args:
        total_iters: The number of epochs or updates that the decay takes. None takes the run's.
        power: The exponent. 1 is a linear decay.
        eta_min: The learning rate from `total_iters` on.

    Example:
        >>> [Polynomial(4).rate(1.0, t) for t in range(6)]
        [1.0, 0.75, 0.5, 0.25, 0.0, 0.0]
    """

    total_iters: int | None = None
    power: float = 1.0
    eta_min: float = 0.0

    def __post_init__(self) -> None:
        if self.total_iters is not None:
            check_int("total_iters", self.total_iters, 1)
        check_number("power", self.power)
        check_number("eta_min", self.eta_min)

    def rate(self, base: float, t: int) -> float:
        length = _known(self.total_iters, "total_iters")
        remaining = 1 - min(t, length) / length
        return self.eta_min + (base - self.eta_min) * math.pow(remaining, self.power)

    def for_run(self, length: int) -> Schedule:
        return self if self.total_iters else replace(self, total_iters=length)


@dataclass(frozen=True)
class Exponential(Schedule):
    """Decays the learning rate every epoch or update, as PyTorch's `ExponentialLR`::

        lr = base * gamma ** t

    Args:
        gamma: The factor of each decay.
    """

    gamma: float

    def __post_init__(self) -> None:
        check_number("gamma", self.gamma)

    def rate(self, base: float, t: int) -> float:
        return base * self.gamma**t


@dataclass(frozen=True)
class Plateau:
    """Lowers the learning rate when a metric stops improving, as PyTorch's `ReduceLROnPlateau`.

    It reads each new value of the metric "Eval Metric", or of the one that an `LRUpdateHook` names.
    After more than `patience` values in a row with no improvement::

        lr = max(lr * factor, min_lr)

    Args:
        mode: "min" if a lower metric is better, or "max".
        factor: The factor of each reduction, below 1.
        patience: How many values without improvement are tolerated.
        threshold: By how much a value must beat the best so far to be an improvement.
        threshold_mode: "rel" if `threshold` is a fraction of the best value, or "abs".
        cooldown: How many values after a reduction do not count against `patience`.
        min_lr: The lowest learning rate that a reduction gives.
        eps: A reduction by this much or less is not made.
    """

    mode: str = "min"
    factor: float = 0.1
    patience: int = 10
    threshold: float = 1e-4
    threshold_mode: str = "rel"
    cooldown: int = 0
    min_lr: float = 0.0
    eps: float = 1e-8

    def __post_init__(self) -> None:
        check_choice("mode", self.mode, ("min", "max"))
        check_choice("threshold_mode", self.threshold_mode, ("rel", "abs"))
        check_number("factor", self.factor, below=1)
        for name in ("patience", "cooldown"):
            check_int(name, getattr(self, name))
        for name in ("threshold", "min_lr", "eps"):
            check_number(name, getattr(self, name))
