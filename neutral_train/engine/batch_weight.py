"""What a batch weighs: the count that its loss is a mean over.

Accumulation, ranks and evaluation all combine batches by it, and so equal one large batch.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

from neutral_train.backend.contracts import Backend, Model, Reduction
from neutral_train.backend.loss_shapes import IGNORED_LABEL
from neutral_train.backend.registry import backend_of_array
from neutral_train.backend.values import to_float, to_numpy
from neutral_train.utils.checks import BadArgument, check_number
from neutral_train.utils.nested import leaves

WeightFunction = Callable[[Any], Any] | None


def count_samples(batch: Any) -> int:
    """Return the length of the batch's first array, or 1 if it has none."""
    shapes: Any = (getattr(leaf, "shape", ()) for leaf in leaves(batch))
    return next((int(shape[0]) for shape in shapes if len(shape) and shape[0]), 1)


def count_labels(target: Any) -> int:
    return int((to_numpy(target) != IGNORED_LABEL).sum())


class BatchWeight:
    """`loss` is a name, a callable, or None where the model computes its own."""

    def __init__(self, backend: Backend, model: Model, loss: Any, given: WeightFunction) -> None:
        if not (given is None or callable(given)):
            message = f"batch_weight must be a function of the batch, not {given!r}."
            raise BadArgument(message, "batch_weight")
        self.given, self._model, self._arrays = given, model, backend.arrays
        if isinstance(loss, str):
            is_by_class = loss == "cross_entropy"
            reduction = Reduction(count_labels if is_by_class else lambda y: math.prod(y.shape))
        else:
            reduction = Reduction() if loss is None else backend.reduction(loss)
        self._count = reduction.divisor
        self.is_summed = reduction.is_sum and given is None  # Then batches add up as they are.

    def __call__(self, batch: Any, num_values: int | None = None, on_host: Any = None) -> float:
        """Return the weight of a placed batch.

        Args:
            num_values: The length of a loss that came as one value for each sample.
            on_host: The batch as the loader gave it. Counting there spares a wait for the device.
        """
        if self.given is not None:
            return check_number("batch_weight", to_float("batch_weight", self.given(batch)))
        if self.is_summed:
            return 1
        if num_values and num_values > 1:
            return num_values
        source = on_host if type(on_host) is type(batch) and self._is_readable(on_host) else batch
        count: float | None = None
        if isinstance(batch, Mapping):
            is_for_one_sample = num_values == count_samples(batch)
            count = None if is_for_one_sample else self._model.count_labels(source)
        elif isinstance(batch, (list, tuple)) and len(batch) == 2 and self._count:
            count = self._count(source[1]) if self._arrays.is_array(batch[1]) else None
        return count_samples(batch) if count is None else count

    def _is_readable(self, batch: Any) -> bool:
        owners = {backend_of_array(leaf) for leaf in leaves(batch)} - {None}
        return all(owner is not None and owner.arrays is self._arrays for owner in owners)
