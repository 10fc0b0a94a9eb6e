"""How many samples a batch holds."""

from typing import Any

from neutral_train._nested import children


def count_samples(batch: Any) -> int:
    """Return the length of the batch's first array, or 1 if it has none."""
    return _first_length(batch) or 1


def _first_length(node: Any) -> int | None:
    shape: Any = getattr(node, "shape", ())
    if len(shape):
        return int(shape[0])
    lengths = (_first_length(child) for _, child in children(node) or ())
    return next((length for length in lengths if length), None)
