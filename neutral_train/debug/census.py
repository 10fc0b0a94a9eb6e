"""Counts the values that are not finite."""

from typing import Any, NamedTuple

import numpy as np

from neutral_train.debug.model_probe import arrays_in


class Census(NamedTuple):
    size: int
    nan: int
    above: int  # Positive infinities.
    below: int
    largest: float  # Of the finite values' magnitudes.

    @property
    def is_finite(self) -> bool:
        return not (self.nan or self.above or self.below)

    @property
    def is_more_than_a_mask(self) -> bool:
        return bool(self.nan or self.above)

    def __str__(self) -> str:
        counts = {"NaN": self.nan, "infinite": self.above + self.below}
        return (
            f"{' and '.join(f'{n} {what}' for what, n in counts.items() if n)} of {self.size} "
            "values"
        )


def census(tree: Any) -> Census:
    arrays = [array for array in arrays_in(tree) if array.dtype.kind == "f"]
    counts = (
        sum(int(test(a).sum()) for a in arrays) for test in (np.isnan, np.isposinf, np.isneginf)
    )
    largest = max((np.abs(a[np.isfinite(a)]).max(initial=0) for a in arrays), default=0)
    return Census(sum(array.size for array in arrays), *counts, float(largest))  # type: ignore[call-arg]
