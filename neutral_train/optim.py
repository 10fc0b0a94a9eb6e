"""Optimizers as plain settings. Each follows PyTorch's update rule on every backend.

A spec holds no parameters and no state: the Trainer builds the real optimizer from it, so one spec
can serve several runs.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from neutral_train.utils.checks import BadArgument, check_bool, check_number, suggestion

__all__ = ["SGD", "Adam", "AdamW", "OptimizerSpec", "RMSprop"]

_GROUP_SETTINGS = ("lr", "lr_mult", "weight_decay")


@dataclass(frozen=True)
class OptimizerSpec:
    """Base of the specs below.

    `groups` maps patterns of parameter names to an `lr`, `lr_mult` or `weight_decay` of their own.
    A pattern is a glob, the name of a submodule, or ":norm" for the normalisation layers. Every
    pattern that matches applies, in order:

    >>> no_decay = {"weight_decay": 0}
    >>> spec = AdamW(1e-3, groups={"backbone": {"lr": 1e-4}, "*.bias": no_decay, ":norm": no_decay})
    """

    lr: float
    groups: Mapping[str, Mapping[str, float]] = field(
        default_factory=dict, kw_only=True, hash=False
    )

    def __post_init__(self) -> None:
        check_number("lr", self.lr)
        check_number("weight_decay", getattr(self, "weight_decay", 0))
        _check_groups(self.groups)


def _check_groups(groups: object) -> None:
    if not isinstance(groups, Mapping) or not all(isinstance(g, Mapping) for g in groups.values()):
        example = "{'*.bias': {'weight_decay': 0}}"
        raise BadArgument(f"groups must map patterns to settings, as in {example}.", "groups")
    for pattern, settings in groups.items():
        for name, value in settings.items():
            if name not in _GROUP_SETTINGS:
                raise BadArgument(
                    f"The group {pattern!r} may set {', '.join(_GROUP_SETTINGS)}, not {name!r}."
                    + suggestion(name, _GROUP_SETTINGS),
                    "groups",
                )
            check_number(f"{name} of the group {pattern!r}", value)


@dataclass(frozen=True)
class SGD(OptimizerSpec):
    """With g = gradient + weight_decay * w: b = momentum * b + g, then w -= lr * b.

    With `nesterov`, w -= lr * (g + momentum * b).
    """

    momentum: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("momentum", self.momentum)
        if check_bool("nesterov", self.nesterov) and not self.momentum:
            raise BadArgument("nesterov needs a momentum above 0, such as 0.9.", "nesterov")


@dataclass(frozen=True)
class Adam(OptimizerSpec):
    """w -= lr * m / (sqrt(v) + eps), with m and v the bias-corrected means of g and g * g.

    `weight_decay * w` is added to the gradient.
    """

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.betas, (list, tuple)) or len(self.betas) != 2:
            message = f"betas must be two numbers such as [0.9, 0.999], not {self.betas!r}."
            raise BadArgument(message, "betas")
        betas = tuple(check_number("betas", beta, below=1) for beta in self.betas)
        object.__setattr__(self, "betas", betas)
        check_number("eps", self.eps)


@dataclass(frozen=True)
class AdamW(Adam):
    """w -= lr * weight_decay * w, then Adam without decay."""

    weight_decay: float = 1e-2


@dataclass(frozen=True)
class RMSprop(OptimizerSpec):
    """With g = gradient + weight_decay * w: v = alpha * v + (1 - alpha) * g * g.

    Then b = momentum * b + g / (sqrt(v) + eps), and w -= lr * b. `centered` subtracts the square
    of g's running mean from v.
    """

    lr: float = 1e-2
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.0
    momentum: float = 0.0
    centered: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("alpha", self.alpha, below=1)
        check_number("eps", self.eps)
        check_number("momentum", self.momentum)
        check_bool("centered", self.centered)
