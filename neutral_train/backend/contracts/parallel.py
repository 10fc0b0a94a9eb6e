"""The roles of training in several processes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from numpy.typing import NDArray

from neutral_train.backend.contracts.arrays import Array
from neutral_train.backend.contracts.optimizer import Optimizer

Value = TypeVar("Value")


class Communicator(ABC):
    """The ranks of a job. The core provides it, and every rank makes the same calls in order.

    `purpose` completes the sentence "rank 0 waited for the other ranks at ...".

    Attributes:
        rank: This process's number.
        world_size: The number of processes.
        takes_dlpack: Whether `sum` takes a DLPack capsule of the host's memory.
        takes_gpu_dlpack: The same for a GPU's memory.
    """

    rank: int
    world_size: int
    takes_dlpack = False
    takes_gpu_dlpack = False

    @abstractmethod
    def exchange(self, value: Value, purpose: str) -> list[Value]:
        """Return every rank's picklable value. A rank's failure, or other purpose, raises here.

        Args:
            value: This rank's.
            purpose: What the ranks meet for.
        """

    @abstractmethod
    def exchange_json(self, value: Any, purpose: str) -> list[Any]:
        """The same without pickle, for what the ranks tell each other at every update.

        Args:
            value: This rank's. Tuples come back as lists.
            purpose: What the ranks meet for.
        """

    @abstractmethod
    def broadcast(self, buffer: NDArray[Any], source: int, purpose: str) -> None:
        """Fill a contiguous buffer from `source`'s.

        Args:
            buffer: Of the same size on every rank.
            source: A rank.
            purpose: What the ranks meet for.
        """

    @abstractmethod
    def sum(self, buffer: Any, purpose: str) -> None:
        """Add up the ranks' buffers, in place.

        Args:
            buffer: Contiguous NumPy floats, or a DLPack capsule of a kind that it takes.
            purpose: What the ranks meet for.
        """

    @abstractmethod
    def waiting_for(self, purpose: str) -> AbstractContextManager[object]:
        """Explain a timeout or a lost rank in the framework's own collectives.

        Args:
            purpose: What the ranks meet for.
        """


class GradSync(ABC):
    """Keeps the ranks' copies of a model alike. The core gives them the same weights to start.

    Attributes:
        carries_losses: Whether it has `average_with_losses`. The ranks then meet once an update.
        overlaps: Whether it has `start_averaging`, and the model is large enough to gain by it.
    """

    carries_losses = overlaps = False

    def users_own(self) -> set[str]:
        """Return the names in the model's state that the user's own parallelism looks after."""
        return set()

    def start(self) -> None:  # noqa: B027
        """A run begins."""

    def batch_scope(self, ends_window: bool) -> AbstractContextManager[object]:
        """Around one batch's forward and backward.

        Args:
            ends_window: Whether an update follows. Nothing is reduced before that.
        """
        return nullcontext()

    def prepare_backward(self, losses: Value) -> Value:
        """Return the losses to differentiate, for a framework that reduces during backward.

        Args:
            losses: Those of this rank's batch, by name.
        """
        return losses

    def before_meeting(self) -> None:  # noqa: B027
        """Raise now what would otherwise leave the other ranks waiting in `average_with_losses`."""

    def start_averaging(self, weight: float) -> None:  # noqa: B027
        """Send off the gradients as the coming backward pass completes them.

        Args:
            weight: A factor on this rank's gradients, as in the call that will finish the work.
        """

    def finish_backward(self) -> None:  # noqa: B027
        """The user's own step may look at the gradients from here on."""

    def average_with_losses(self, weight: float, losses: Sequence[Array]) -> Array:
        """Do `average` and `share_statistics` in one go, and return a row of losses for each rank.

        Args:
            weight: A factor on this rank's gradients.
            losses: Scalars or floats, as many on each rank.
        """
        raise NotImplementedError

    @abstractmethod
    def average(self, weight: float = 1.0, without: Sequence[Optimizer] = ()) -> None:
        """Average the gradients that backward has not. One that no rank has stays absent.

        Args:
            weight: A factor on this rank's gradients.
            without: Optimizers whose parameters are left out.
        """

    @abstractmethod
    def share_statistics(self) -> None:
        """Give every rank the running statistics of rank 0."""

    @abstractmethod
    def before_each_step(self, callback: Callable[[], None]) -> AbstractContextManager[object]:
        """Inside, each native optimizer calls `callback` before it updates.

        Args:
            callback: It takes no argument.
        """
