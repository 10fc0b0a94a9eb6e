"""One training step, in the order that every backend follows."""

from typing import Any

from neutral_train._checks import check_number
from neutral_train.backend.contracts import Optimizer, Precision
from neutral_train.engine._objective import TOTAL_LOSS, Objective


class Step:
    def __init__(
        self,
        objective: Objective,
        optimizer: Optimizer,
        precision: Precision,
        clip_grad_norm: float,
        clip_grad_value: float,
    ) -> None:
        self._objective = objective
        self._optimizer = optimizer
        self._precision = precision
        self._clip_norm = check_number("clip_grad_norm", clip_grad_norm)
        self._clip_value = check_number("clip_grad_value", clip_grad_value)

    def run(self, batch: Any) -> dict[str, float]:
        """Train on a placed batch, and return its losses."""
        optimizer = self._optimizer
        with self._precision.training_scope():
            losses = self._objective.losses(batch)
        optimizer.backward(losses[TOTAL_LOSS])
        # The step's only transfer to the host. It also bounds an asynchronous framework's queue.
        arrays = {name: loss for name, loss in losses.items() if not isinstance(loss, float)}
        values, norm = optimizer.read(list(arrays.values()), clipping=self._clip_norm > 0)
        if self._clip_norm:
            optimizer.clip_by_norm(self._clip_norm, norm)
        if self._clip_value:
            optimizer.clip_by_value(self._clip_value)
        optimizer.step()
        optimizer.zero_gradients()
        return losses | dict(zip(arrays, values, strict=True))
