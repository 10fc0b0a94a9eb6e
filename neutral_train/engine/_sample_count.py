"""How many samples a batch holds."""

from typing import Any

from neutral_train._nested import leaves


def count_samples(batch: Any) -> int:
    """Return the length of the batch's first array, or 1 if it has none."""
    shapes: Any = (getattr(leaf, "shape", ()) for leaf in leaves(batch))
    return next((int(shape[0]) for shape in shapes if len(shape) and shape[0]), 1)
