"""How the ranks share a run. The loop, the step and the checkpoints each call one `Strategy`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar

from neutral_train.backend.contracts import Array, Optimizer, Reading
from neutral_train.distributed.communicator import LocalCommunicator

Value = TypeVar("Value")

_NO_SCOPE = nullcontext()


class Vote(NamedTuple):
    """What a rank asks for between two iterations, and then what all have agreed."""

    stop: bool
    signal: int | None
    periodic_checkpoint: bool
    saves: Sequence[Any]
    watches_next_window: bool = False  # Before its last iteration.


class Failure(NamedTuple):
    can_save: bool  # The run stands at an update, which a resume can go on from.
    is_part_of_stop: bool  # The stop has cut it short, or its signal has killed the workers.
    num_iters_completed: int
    signal: int | None


class Strategy:
    """Every rank makes the same calls in the same order. The defaults suit a single process.

    `purpose` and `iteration` say in an error where a rank was kept waiting.

    Attributes:
        weighs_late: The ranks need not know each other's batches before they reduce the gradients.
        is_sharded: No rank holds the whole model.
    """

    weighs_late = is_sharded = False

    def __init__(self, communicator: LocalCommunicator) -> None:
        self.communicator = communicator
        self.rank, self.world_size = communicator.rank, communicator.world_size

    def all_gather(self, value: Value, purpose: str) -> list[Value]:
        """Return every rank's `value`, which must be picklable."""
        return self.communicator.exchange(value, purpose)

    def meet(self, value: Any, purpose: str) -> list[Any]:
        """The same as JSON, for each update."""
        return self.communicator.exchange_json(value, purpose)

    def start(self) -> None:
        """A run begins. Give every rank the same weights."""

    def vote(self, own: Vote, purpose: str) -> Vote:
        """Agree on whether to stop, and on what to save."""
        return own

    def agree_on_failure(self, error: BaseException, own: Failure, is_in_step: bool) -> Failure:
        """Tell the others of `error`. The result can be saved only if every rank's can."""
        return own

    def iteration_scope(self, before_step: Callable[[], None]) -> AbstractContextManager[object]:
        """Inside, a native optimizer's `step` calls `before_step`, if gradients are shared."""
        return _NO_SCOPE

    def batch_scope(self, ends_window: bool, iteration: int) -> AbstractContextManager[object]:
        """Around one batch's forward and backward pass."""
        return _NO_SCOPE

    def explaining_waits(self, iteration: int) -> AbstractContextManager[object]:
        """Around code in which the framework itself may wait for other ranks."""
        return _NO_SCOPE

    def share_new_weights(self, iteration: int) -> bool:
        """Make alike the deferred weights that a forward pass has drawn. Say if there were any."""
        return False

    def prepare_backward(self, losses: Value) -> Value:
        """Return the losses to differentiate in place of these."""
        return losses

    @property
    def overlaps(self) -> bool:
        """Whether `start_reducing` is worth the meeting that must come before it."""
        return False

    def before_meeting(self) -> None:
        """With `weighs_late`: raise now what would leave the others waiting in the reduction."""

    def start_reducing(self, weight: float) -> None:
        """The coming backward pass is an update's last."""

    def finish_backward(self) -> None:
        """The user's own step may look at the gradients from here on."""

    def reduce_gradients(self, weight: float = 1.0, without: Sequence[Optimizer] = ()) -> None:
        """Average the gradients, but for those of `without`, with this rank's times `weight`."""

    def reduce_with_losses(self, weight: float, losses: Sequence[Array]) -> Array:
        """With `weighs_late`: also share the statistics, and return each rank's row of losses."""
        raise NotImplementedError

    def combine(self, readings: Sequence[Reading]) -> Reading:
        """Return what the ranks' readings say of the whole model."""
        return readings[0]

    def share_statistics(self) -> None:
        """Give every rank the same running statistics."""

    def after_manual_step(self, iteration: int) -> None:
        """The user's code has updated the weights without `Trainer.update`."""


class SingleProcess(Strategy):
    def __init__(self) -> None:
        super().__init__(LocalCommunicator())
