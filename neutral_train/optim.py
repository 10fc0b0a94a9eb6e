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
    """The base class of the optimizers' settings. Pass a subclass to the Trainer as `optimizer`.

    Args:
        lr: The learning rate, before any schedule or warmup.
        groups: Maps patterns of parameter names to an `lr`, `lr_mult` or `weight_decay` of their
            own. A pattern is a glob, the name of a submodule, or ":norm" for the normalisation
            layers. Every pattern that matches applies, in order. The Trainer refuses one that
            matches nothing, except ":norm".

    Example:
        >>> no_decay = {"weight_decay": 0}
        >>> spec = AdamW(1e-3, groups={"backbone": {"lr_mult": 0.1}, ":norm": no_decay})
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
    """Stochastic gradient descent, as `torch.optim.SGD` without dampening.

    For each weight w, with the momentum buffer b starting at 0::

        g = gradient + weight_decay * w
        b = momentum * b + g
        w -= lr * b                   # with nesterov: w -= lr * (g + momentum * b)

    Args:
        lr: The learning rate.
        momentum: How much of the buffer each update keeps.
        weight_decay: The L2 penalty's factor.
        nesterov: Use Nesterov momentum. It needs a `momentum` above 0.
        groups: Settings for some of the parameters. See `OptimizerSpec`.

    Example:
        >>> spec = SGD(0.1, momentum=0.9, weight_decay=5e-4)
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
    """Adam, as `torch.optim.Adam` without AMSGrad.

    For each weight w at update t = 1, 2, ..., with m and v starting at 0::

        g = gradient + weight_decay * w
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        w -= lr * (m / (1 - beta1**t)) / (sqrt(v / (1 - beta2**t)) + eps)

    Args:
        lr: The learning rate.
        betas: beta1 and beta2, each from 0 to below 1.
        eps: Added to the denominator.
        weight_decay: The L2 penalty's factor. For decoupled decay, use `AdamW`.
        groups: Settings for some of the parameters. See `OptimizerSpec`.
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
    """Adam with decoupled weight decay, as `torch.optim.AdamW` without AMSGrad.

    Each update shrinks the weight, then takes `Adam`'s step with g = gradient::

        w -= lr * weight_decay * w

    Args:
        lr: The learning rate.
        betas: beta1 and beta2, each from 0 to below 1.
        eps: Added to the denominator.
        weight_decay: The decay's factor.
        groups: Settings for some of the parameters. See `OptimizerSpec`.

    Example:
        >>> spec = AdamW(3e-4, weight_decay=0.05, groups={"*.bias": {"weight_decay": 0}})
    """

    weight_decay: float = 1e-2


@dataclass(frozen=True)
class RMSprop(OptimizerSpec):
    """RMSprop, as `torch.optim.RMSprop`.

    For each weight w, with v, m and b starting at 0::

        g = gradient + weight_decay * w
        v = alpha * v + (1 - alpha) * g**2
        m = alpha * m + (1 - alpha) * g       # only if centered; else m stays 0
        b = momentum * b + g / (sqrt(v - m**2) + eps)
        w -= lr * b

    Args:
        lr: The learning rate.
        alpha: How much of the running averages each update keeps, from 0 to below 1.
        eps: Added to the denominator.
        weight_decay: The L2 penalty's factor.
        momentum: How much of the buffer b each update keeps.
        centered: Divide by the gradient's standard deviation, not by its root mean square.
        groups: Settings for some of the parameters. See `OptimizerSpec`.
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
