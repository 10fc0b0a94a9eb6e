"""The iterations that lead to one update: one of them, or `accumulate`.

Their gradients must add up to a mean by the batches' weights, over all ranks. The total weight is
not known before the last batch, so each is scaled as if all were like the first, and
`correction` mends that at the update.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from neutral_train.backend.contracts import Array, Optimizer
from neutral_train.errors import UsageError


class SeenBatch(NamedTuple):
    """What it takes to replay a forward pass."""

    iteration: int
    batch: Any
    random_state: Any


class Window:
    def __init__(self, size: int, is_summed: bool) -> None:
        self._size, self._is_summed = size, is_summed
        self.batch_weights: dict[int, float] = {}  # Of each iteration's first, over all ranks.
        self.rank_weights: list[float] = []  # Of this iteration.
        self.has_real_batch = False  # Not only padding, for a rank whose data has run out.
        self.batches: list[SeenBatch] = []
        self.unread: list[tuple[str, Array | float, bool]] = []  # Losses, and whether they count.
        self.fault: str | None = None  # The first loss that was not finite.
        self.updated: list[Optimizer] = []

    def add(self, iteration: int, rank_weights: list[float], rank: int) -> float:
        """Count a backward pass, and return the factor on this rank's loss in it."""
        total, earlier = sum(rank_weights), self.batch_weights.get(iteration)
        if self._size > 1 and earlier not in (None, total):
            raise UsageError(
                f"With accumulate, the backward passes of an iteration must weigh alike, but one "
                f"weighs {earlier:g} and another {total:g}. Add the losses up, and call "
                "self.backward() once."
            )
        first = self.batch_weights[iteration] = earlier or total
        pairs = zip(self.rank_weights, rank_weights, strict=False)
        self.rank_weights = [old or new for old, new in pairs] if self.unread else rank_weights
        if not rank_weights[rank]:
            return 0
        factor = rank_weights[rank] * len(rank_weights) / self._expected_weight()
        return factor if self._is_summed else factor * (first / total)

    @property
    def has_labels(self) -> bool:
        return any(self.batch_weights.values())

    @property
    def correction(self) -> float:
        if self._is_summed or not self.has_labels:
            return 1
        return self._expected_weight() / sum(self.batch_weights.values())

    def _expected_weight(self) -> float:
        return (
            1 if self._is_summed else next(filter(None, self.batch_weights.values())) * self._size
        )

    def unread_arrays(self) -> list[Array]:
        return [loss for _, loss, _ in self.unread if not isinstance(loss, float)]

    def take_losses(self, values: Iterable[float]) -> dict[str, float]:
        """Given the values of `unread_arrays`, return the losses. Those of one name add up."""
        read, losses = iter(values), dict[str, float]()
        for name, loss, counts in self.unread:
            value = loss if isinstance(loss, float) else next(read)
            losses[name] = losses.get(name, 0) + (value if counts else 0)
        self.unread = []
        return losses
