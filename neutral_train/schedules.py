"""Learning-rate schedules for any backend.

A schedule is a pure function `rate(base, t)` of a group's base rate and a count `t` of completed
epochs or updates. `Plateau` alone also depends on a metric.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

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
    """Subclass this and write `rate` for a schedule of your own."""

    @abstractmethod
    def rate(self, base: float, t: int) -> float: ...


@dataclass(frozen=True)
class Constant(Schedule):
    """base"""

    def rate(self, base: float, t: int) -> float:
        return base


@dataclass(frozen=True)
class Step(Schedule):
    """base * gamma ** (t // step_size)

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
    """base * gamma ** (the number of milestones that t has reached)"""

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
    """eta_min + (base - eta_min) * (1 + cos(pi * t / t_max)) / 2

    As in PyTorch, the curve rises again after `t_max`.
    """

    t_max: int
    eta_min: float = 0.0

    def __post_init__(self) -> None:
        check_int("t_max", self.t_max, 1)
        check_number("eta_min", self.eta_min)

    def rate(self, base: float, t: int) -> float:
        return self.eta_min + (base - self.eta_min) * (1 + math.cos(math.pi * t / self.t_max)) / 2


@dataclass(frozen=True)
class Polynomial(Schedule):
    """eta_min + (base - eta_min) * (1 - min(t, total_iters) / total_iters) ** power"""

    total_iters: int
    power: float = 1.0
    eta_min: float = 0.0

    def __post_init__(self) -> None:
        check_int("total_iters", self.total_iters, 1)
        check_number("power", self.power)
        check_number("eta_min", self.eta_min)

    def rate(self, base: float, t: int) -> float:
        remaining = 1 - min(t, self.total_iters) / self.total_iters
        return self.eta_min + (base - self.eta_min) * math.pow(remaining, self.power)


@dataclass(frozen=True)
class Exponential(Schedule):
    """base * gamma ** t"""

    gamma: float

    def __post_init__(self) -> None:
        check_number("gamma", self.gamma)

    def rate(self, base: float, t: int) -> float:
        return base * self.gamma**t


@dataclass(frozen=True)
class Plateau:
    """Multiplies the rate by `factor` after more than `patience` readings with no improvement.

    The arguments and the rule are those of PyTorch's `ReduceLROnPlateau`.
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
