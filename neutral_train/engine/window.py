"""The iterations that lead to one update: one of them, or `accumulate`.

Their gradients must add up to a mean by the batches' weights, over all ranks. The total weight is
not known before the last batch, so each is scaled as if all were like the first, and
`correction` mends that at the update. Where ranks can, each does so by its own batches alone, and
learns the others' weights only then.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from neutral_train.backend.contracts import Array, Optimizer
from neutral_train.errors import UsageError


class SeenBatch(NamedTuple):
    """What it takes to replay a forward pass."""

    iteration: int
    batch: Any
    random_state: Any


class Turn:
    """The backward passes that a call of `update` takes. A GAN has two turns in an iteration."""

    def __init__(self, iteration: int, rank_weights: list[float]) -> None:
        self.iteration, self.rank_weights = iteration, rank_weights
        self.weight = 0.0  # Of the first pass that has any, over all ranks.
        self.own_weights: list[float] = []  # This rank's, in each pass.
        self.unread: list[tuple[str, Array | float, bool]] = []  # Losses, and whether they count.
        self.loss = 0.0
        self.fault: str | None = None  # Which loss was not finite.
        self.is_empty: Callable[[], bool] | None = None  # Where the weight has not been counted.
        self.closure: Callable[[], object] | None = None
        self.taken_by: list[Optimizer] = []

    def unread_arrays(self) -> list[Array]:
        return [loss for _, loss, _ in self.unread if not isinstance(loss, float)]

    def take_losses(self, values: Iterator[float]) -> dict[str, float]:
        """Given the values of `unread_arrays`, return the losses. Those of one name add up."""
        losses = dict[str, float]()
        for name, loss, counts in self.unread:
            value = loss if isinstance(loss, float) else next(values)
            losses[name] = losses.get(name, 0) + (value if counts else 0)
        self.unread = []
        return losses

    def weigh(self, rank_weights: list[float]) -> None:
        self.rank_weights, self.weight = rank_weights, sum(rank_weights)


class Window:
    """`num_apart` is the number of ranks, if each scales its batches by itself. Else it is 1."""

    def __init__(self, size: int, is_summed: bool, num_apart: int = 1) -> None:
        self._size, self._is_summed, self.num_apart = size, is_summed, num_apart
        self.turns: list[Turn] = []
        self.rank_losses: list[Any] | None = None  # What each rank has said that it will send.
        self._expected_weight = 0.0
        self._last_taken: dict[Optimizer, int] = {}
        self.turn: Turn | None = None  # The newest.
        self.waiting: dict[Optimizer, list[Turn]] = {}  # Taken, and not yet applied.
        self.together: dict[tuple[Optimizer, ...], None] = {}  # As `update` has named them.
        self.set_aside: dict[Optimizer, Any] = {}  # Gradients that other turns must not reach.
        self.is_unread = False  # Its update has been left to the device.
        self.has_real_batch = False  # Not only padding, for a rank whose data has run out.
        self.batches: list[SeenBatch] = []

    @property
    def is_turn_open(self) -> bool:
        """Whether there has been a backward pass since the last call of `update`."""
        return self.turn is not None and not self.turn.taken_by

    def unread(self) -> list[Turn]:
        return [turn for turn in self.turns if turn.unread]

    def add(self, iteration: int, rank_weights: list[float], rank: int) -> tuple[Turn, float]:
        """Count a backward pass. Return its turn, and the factor on this rank's loss in it."""
        turn, total = self.turn, sum(rank_weights)
        if turn is None or turn.taken_by:
            turn = self.turn = Turn(iteration, rank_weights)
            self.turns.append(turn)
            if self._size == 1:
                self._expected_weight = 0
        elif self._size > 1 and turn.weight != total:
            raise UsageError(
                f"With accumulate, the backward passes of an update must weigh alike, but one "
                f"weighs {turn.weight:g} and another {total:g}. Add the losses up, and call "
                "self.backward() once."
            )
        else:
            pairs = zip(turn.rank_weights, rank_weights, strict=True)
            turn.rank_weights = [old or new for old, new in pairs]
        turn.weight = turn.weight or total
        turn.own_weights.append(own := rank_weights[rank])
        self._expected_weight = self._expected_weight or total * self._size
        if not own or self._is_summed:
            return turn, own * len(rank_weights)
        return turn, own * len(rank_weights) / self._expected_weight * (turn.weight / total)

    def refuse_second_update(self, optimizers: Sequence[Optimizer], iteration: int) -> None:
        if any(self._last_taken.get(optimizer) == iteration for optimizer in optimizers):
            raise UsageError("With accumulate, an optimizer takes one self.update() an iteration.")
        self._last_taken.update(dict.fromkeys(optimizers, iteration))

    def take(self, turn: Turn, optimizers: Sequence[Optimizer]) -> None:
        turn.taken_by += optimizers
        self.together[tuple(optimizers)] = None
        for optimizer in optimizers:
            self.waiting.setdefault(optimizer, []).append(turn)

    def correction(self, turns: Sequence[Turn]) -> float:
        weight = sum([turn.weight for turn in turns])
        is_right = self._is_summed or not weight
        return self.num_apart if is_right else self.num_apart * self._expected_weight / weight

    def loss(self, optimizer: Optimizer) -> float:
        """The loss that the optimizer's gradients are those of."""
        turns = self.waiting[optimizer]
        if self._is_summed:
            return sum(turn.loss for turn in turns)
        weight = sum(turn.weight for turn in turns)
        return sum(turn.loss * (turn.weight / weight) for turn in turns)
