"""The iterations that lead to one update: one of them, or `accumulate`.

Their gradients must add up to a mean by the batches' weights, over all ranks. The total weight is
not known before the last batch, so each is scaled as if all were like the first, and
`correction` mends that at the update.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from neutral_train.backend.contracts import Array, Optimizer


class SeenBatch(NamedTuple):
    """What it takes to replay a forward pass."""

    iteration: int
    batch: Any
    random_state: Any


class Window:
    def __init__(self, size: int, is_summed: bool) -> None:
        self._size, self._is_summed = size, is_summed
        self.weights: dict[int, float] = {}  # By iteration: its first batch's, over all ranks.
        self.rank_weights: list[float] = []  # Of the last backward pass.
        self.has_real_batch = False  # Not only padding, for a rank whose data has run out.
        self.batches: list[SeenBatch] = []
        self.unread: list[tuple[str, Array | float]] = []  # Losses that are still on the device.
        self.fault: str | None = None  # The first loss that was not finite.
        self.updated: list[Optimizer] = []

    def add(self, iteration: int, rank_weights: list[float], rank: int) -> float:
        """Count a backward pass, and return the factor on this rank's loss in it."""
        self.rank_weights, total = rank_weights, sum(rank_weights)
        first = self.weights.setdefault(iteration, total)
        if not (rank_weights[rank] and first):
            return 0
        factor = rank_weights[rank] * len(rank_weights) / self._expected_weight()
        return factor if self._is_summed else factor * (first / total)

    @property
    def has_weight(self) -> bool:
        return any(self.weights.values())

    @property
    def correction(self) -> float:
        if self._is_summed or not self.has_weight:
            return 1
        return self._expected_weight() / sum(self.weights.values())

    def _expected_weight(self) -> float:
        return 1 if self._is_summed else next(filter(None, self.weights.values())) * self._size

    def unread_arrays(self) -> list[Array]:
        return [loss for _, loss in self.unread if not isinstance(loss, float)]

    def take_losses(self, values: Iterable[float]) -> dict[str, float]:
        """Given the values of `unread_arrays`, return the losses. Those of one name add up."""
        read, losses = iter(values), dict[str, float]()
        for name, loss in self.unread:
            losses[name] = losses.get(name, 0) + (loss if isinstance(loss, float) else next(read))
        self.unread = []
        return losses
