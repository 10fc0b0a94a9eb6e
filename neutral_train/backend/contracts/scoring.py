"""What the core needs to know of a framework's own losses and metrics."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from neutral_train.backend.contracts.arrays import Array


class Reduction(NamedTuple):
    """How a loss turns a batch into one number. The default is a mean over the samples.

    Args:
        divisor: Given the target, perhaps in NumPy, returns what the mean is divided by.
        is_sum: Whether the loss is a sum instead.
    """

    divisor: Callable[[Array], float] | None = None
    is_sum: bool = False


class StatefulMetric(ABC):
    """A metric that has to see the whole set, such as an AUC. It is made empty."""

    @abstractmethod
    def update(self, output: Any, targets: Sequence[Any]) -> None:
        """Take one batch, in this framework's arrays on the host.

        Args:
            output: The model's.
            targets: The rest of the batch.
        """

    @abstractmethod
    def result(self) -> Any:
        """Return a number, an array or a dict of those, without asking any other rank."""
