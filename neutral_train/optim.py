"""Optimizers as plain settings. Each follows PyTorch's update rule on every backend.

A spec holds no parameters and no state: the Trainer builds the real optimizer from it, so one spec
can serve several runs.
"""

from dataclasses import dataclass

from neutral_train._checks import BadArgument, check_bool, check_number

__all__ = ["SGD", "Adam", "OptimizerSpec"]


@dataclass(frozen=True)
class OptimizerSpec:
    """Base of the specs below."""

    lr: float

    def __post_init__(self) -> None:
        check_number("lr", self.lr)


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
        check_number("weight_decay", self.weight_decay)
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
        check_number("weight_decay", self.weight_decay)
