"""What, by the numbers alone, may have turned one array into another."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from neutral_train.parity.measure import error
from neutral_train.parity.reference import Values
from neutral_train.utils.text import shapes_text


def _sigmoid(x: Values) -> Values:
    return (1 + np.tanh(x / 2)) / 2  # type: ignore[no-any-return]


def _softmax(x: Values, axis: int) -> Values:
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)  # type: ignore[no-any-return]


_ACTIVATIONS: dict[str, Callable[[Values], Values]] = {
    "no activation": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
    "silu": lambda x: x * _sigmoid(x),
    "elu": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "softplus": lambda x: np.logaddexp(0, x),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu by tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "softmax over the last axis": lambda x: _softmax(x, -1),
    "softmax over axis 1": lambda x: _softmax(x, min(1, x.ndim - 1)),
    "softmax over axis 0": lambda x: _softmax(x, 0),
    "log_softmax": lambda x: np.log(_softmax(x, -1)),
}


def _resized(x: Values, size: tuple[int, ...], corners: bool | None) -> Values:
    """Bilinear with or without aligned corners, or with None the nearest."""
    for axis, new in zip((2, 3), size, strict=True):
        old, steps = x.shape[axis], np.arange(new)
        if corners is None:
            x = x.take(steps * old // new, axis)
            continue
        at = steps * (old - 1) / max(new - 1, 1) if corners else (steps + 0.5) * old / new - 0.5
        low = (at := at.clip(0, old - 1)).astype(int)
        fraction = (at - low).reshape([-1] + [1] * (3 - axis))
        x = (
            x.take(low, axis) * (1 - fraction)
            + x.take(np.minimum(low + 1, old - 1), axis) * fraction
        )
    return x


def _operations(source: Values, result: Values) -> Iterator[tuple[str, Values]]:
    if source.size == result.size:
        for name, function in _ACTIVATIONS.items():
            yield name, function(source).reshape(result.shape)
        if (negative := source.ravel() < 0).any():
            slope = float(np.median(result.ravel()[negative] / source.ravel()[negative]))
            leaky = np.where(source > 0, source, slope * source)
            yield f"leaky relu with slope {slope:.3g}", leaky.reshape(result.shape)
    elif source.ndim == result.ndim == 4 and source.shape[:2] == result.shape[:2]:
        for before in (source, np.maximum(source, 0)):
            for corners in (True, False):
                name = f"a bilinear resize with align_corners={corners}"
                yield name, _resized(before, result.shape[2:], corners)
            yield "a nearest resize", _resized(before, result.shape[2:], None)


def _operation(source: Values | None, result: Values | None, tolerance: float) -> str | None:
    if source is None or result is None or not source.size or not source.ndim:
        return None
    with np.errstate(all="ignore"):
        tried = _operations(source, result)
        return next((name for name, values in tried if error(values, result) <= tolerance), None)


def guess_operations(
    source: Values | None, a: Values | None, b: Values | None, tolerance: float
) -> str | None:
    """Name the activation or the resize that each model has applied to `source`, if they differ."""
    first, second = (_operation(source, each, tolerance) for each in (a, b))
    if not (first and second) or first == second:
        return None
    what = "resize" if "resize" in first else "activation"
    return f"The {what} differs: a applies {first}, and b {second}."


def guess_relation(
    a: Values | None, b: Values | None, earlier: dict[str, Values], tolerance: float
) -> str | None:
    """Say how b's array follows from a's. `earlier` holds values that both sides agree on."""
    if a is None or b is None:
        return None
    if a.size != b.size:
        return f"The shape is {shapes_text([a.shape])} in a, and {shapes_text([b.shape])} in b."
    first, second = a.ravel().astype(float), b.ravel().astype(float)
    if not (first.size and np.isfinite(first).all() and np.isfinite(second).all()):
        return None
    if error(np.sort(first), np.sort(second)) <= tolerance:
        return (
            "The values are the same in another order: check a transpose, a reshape or a "
            "concatenation."
        )
    ratio = first @ second / (first @ first) if first.any() else None
    if ratio is not None and error(first * ratio, second) <= tolerance:
        return f"b's values are {ratio:.4g} times a's."
    if error(first + (shift := np.mean(second - first)), second) <= tolerance:
        return f"b's values are a's plus {shift:.4g}."
    for name, values in earlier.items():
        for side, difference in (("b", first - second), ("a", second - first)):
            if values.size == first.size and error(values.ravel(), difference) <= tolerance:
                return f"{side} lacks a residual connection, which adds {name}."
    has_interior = a.shape == b.shape and a.ndim == 4 and min(a.shape[2:]) > 2
    if has_interior and error(a[..., 1:-1, 1:-1], b[..., 1:-1, 1:-1]) <= tolerance:
        return "Only the borders differ: check the padding, and whether an average counts it."
    return None
