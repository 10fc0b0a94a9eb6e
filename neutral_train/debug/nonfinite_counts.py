"""Counts the values that are not finite."""

from typing import Any, NamedTuple

import numpy as np

from neutral_train.debug.model_probe import numpy_leaves


class NonFiniteCounts(NamedTuple):
    size: int
    nan: int
    posinf: int
    neginf: int
    largest: float  # Of the finite values' magnitudes.

    @property
    def is_finite(self) -> bool:
        return not (self.nan or self.posinf or self.neginf)

    @property
    def has_nan_or_posinf(self) -> bool:
        """Negative infinity alone is usually an attention mask."""
        return bool(self.nan or self.posinf)

    def __str__(self) -> str:
        counts = {"NaN": self.nan, "infinite": self.posinf + self.neginf}
        found = " and ".join(f"{n} {what}" for what, n in counts.items() if n)
        return f"{found} of {self.size} values"


def count_nonfinite(tree: Any) -> NonFiniteCounts:
    arrays = [array for array in numpy_leaves(tree) if array.dtype.kind == "f"]
    nan, posinf, neginf = (
        sum(int(test(a).sum()) for a in arrays) for test in (np.isnan, np.isposinf, np.isneginf)
    )
    largest = max((np.abs(a[np.isfinite(a)]).max(initial=0) for a in arrays), default=0)
    return NonFiniteCounts(sum(array.size for array in arrays), nan, posinf, neginf, float(largest))
