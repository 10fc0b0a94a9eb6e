"""The relative error between two arrays."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from neutral_train.parity.reference import Values, Weights


def error(expected: Values | None, actual: Values | None, min_scale: float = 0.0) -> float:
    """Return the largest difference over the largest magnitude. Axes of length 1 may differ."""
    if expected is None or actual is None:
        return 0.0 if expected is actual else math.inf
    expected, actual = (
        np.squeeze(each).astype(np.float64, copy=False) for each in (expected, actual)
    )
    if expected.shape != actual.shape:
        return math.inf
    finite = np.isfinite(expected)
    if not finite.all():
        if not np.array_equal(expected[~finite], actual[~finite], equal_nan=True):
            return math.inf
        expected, actual = expected[finite], actual[finite]
    is_mask = np.abs(expected) >= 1e8
    if is_mask.any() and np.abs(expected[~is_mask]).max(initial=1e8 * is_mask.all()) < 1e4:
        return max(error(expected[part], actual[part]) for part in (is_mask, ~is_mask))
    difference = float(np.abs(expected - actual).max(initial=0))
    if not difference or not math.isfinite(difference):
        return math.inf if difference else 0.0
    return difference / float(max(np.abs(expected).max(), np.abs(actual).max(), min_scale))


def worst_error(expected: Sequence[Values], actual: Sequence[Values]) -> float:
    """Of outputs, whose shapes must be equal: a loss would broadcast (4, 1) against (4,)."""
    shapes = [
        [each.shape if each.size != 1 else () for each in side] for side in (expected, actual)
    ]
    return max(map(error, expected, actual), default=0.0) if shapes[0] == shapes[1] else math.inf


def in_layout_of(
    expected: Values | None, actual: Values | None, features_last: bool = True
) -> Values | None:
    """Return `expected` in the layout of `actual`, or None if it cannot have that shape.

    Twins may flatten inside or outside a layer, and put time or the batch first.
    """
    if expected is None or actual is None or expected.size != actual.size:
        return None

    def layouts(values: Values) -> Iterator[Values]:
        if values.ndim != actual.ndim or values.shape == actual.shape:
            yield values.reshape(actual.shape)
        if features_last and values.ndim == 3 and values.shape[-1:] == actual.shape[-1:]:
            swapped = values.swapaxes(0, 1)
            if actual.ndim == 2 or swapped.shape == actual.shape:
                yield swapped.reshape(actual.shape)

    options = list(layouts(expected))
    if len(options) == 1:
        return options[0]
    return min(options, key=lambda each: error(each, actual), default=None)


def are_close(first: Values | None, second: Values | None, tolerance: float) -> bool:
    fitted = in_layout_of(first, second)
    return fitted is not None and error(fitted, second) <= tolerance


def min_scale(arrays: Weights) -> float:
    """A bias before a BatchNorm has a gradient of pure rounding, so small arrays get this scale."""
    return 1e-3 * max((float(np.abs(each).max(initial=0)) for each in arrays.values()), default=0.0)
