"""The distance between two arrays, element by element, and how much of it is allowed."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from neutral_train.parity.evidence import Values, Weights

_TIMES_THE_FLOOR = 30


class Limits(NamedTuple):
    layer: float  # Given the same input.
    between: float  # Of what a layer is given.
    output: float
    gradient: float
    change: float


# MXNet's operators take their settings in float32, so float64 twins still differ by 1e-7.
LIMITS = {
    "float64": Limits(1e-6, 1e-6, 1e-5, 1e-5, 1e-3),
    "float32": Limits(1e-4, 1e-4, 1e-3, 5e-2, 1e-1),
}


def for_images(limits: Limits, longest_side: int) -> Limits:
    """MXNet resizes by coordinates in float32, whose rounding grows with the image."""
    return Limits(limits.layer, *(max(limit, 2e-7 * longest_side) for limit in limits[1:]))


def allowed(limit: float, floor: float) -> float:
    return max(limit, _TIMES_THE_FLOOR * floor)


def error(expected: Values | None, actual: Values | None, least_scale: float = 0.0) -> float:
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
    return difference / float(max(np.abs(expected).max(), np.abs(actual).max(), least_scale))


def worst_error(expected: Sequence[Values], actual: Sequence[Values]) -> float:
    """Of outputs, whose shapes must be equal: a loss would broadcast (4, 1) against (4,)."""
    shapes = [
        [each.shape if each.size != 1 else () for each in side] for side in (expected, actual)
    ]
    return max(map(error, expected, actual), default=0.0) if shapes[0] == shapes[1] else math.inf


def laid_out_like(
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
    return (
        options[0]
        if len(options) == 1
        else min(options, key=lambda each: error(each, actual), default=None)
    )


def are_alike(first: Values | None, second: Values | None, limit: float) -> bool:
    fitted = laid_out_like(first, second)
    return fitted is not None and error(fitted, second) <= limit


def least_scale(arrays: Weights) -> float:
    """A bias before a BatchNorm has a gradient of pure rounding, so small arrays get this scale."""
    return 1e-3 * max((float(np.abs(each).max(initial=0)) for each in arrays.values()), default=0.0)
