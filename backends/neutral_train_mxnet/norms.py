"""Reads the losses and the gradient norms, in one transfer to the host."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mxnet import nd
from numpy.typing import NDArray

from neutral_train.backend.contracts import Array
from neutral_train_mxnet.host_views import HostViews


def read_squared_norms(
    scalars: Sequence[Array], arrays: Sequence[Array], num_exact: int, host_views: HostViews
) -> tuple[list[float], list[float]]:
    """Return the values of `scalars`, and each array's sum of squares.

    On a CPU NumPy sums in place, and the first `num_exact` arrays in float64. `multi_sum_sq` would
    be slower there, and 0.2% off at two million elements.
    """
    squares = [0.0] * len(arrays)
    by_type: dict[object, list[int]] = {}
    views = host_views.of(arrays)
    # What is ready first is read first, while backward still runs: losses, then weights.
    values = to_floats(scalars) if views and views[-1].is_viewable else None
    for index in reversed(range(len(arrays))):
        if (flat := views[index].wait_and_view()) is None:
            by_type.setdefault(arrays[index].dtype, []).append(index)
        else:
            squares[index] = _sum_of_squares(flat, index < num_exact)
    if values is not None and not by_type:
        return values, squares
    sums = [
        nd.multi_sum_sq(*(arrays[index] for index in indices), num_arrays=len(indices))
        for indices in by_type.values()
    ]
    numbers = to_floats([*scalars, *sums])
    queued = [index for indices in by_type.values() for index in indices]
    for index, square in zip(queued, numbers[len(scalars) :], strict=True):
        squares[index] = square
    return numbers[: len(scalars)], squares


def _sum_of_squares(flat: NDArray[Any], is_exact: bool) -> float:
    # Not `dot`, whose BLAS threads would then spin beside MXNet's.
    if is_exact or flat.itemsize < 4:
        return float(np.einsum("i,i", flat, flat, dtype=np.float64))
    return float(np.einsum("i,i", flat, flat))


def to_floats(vectors: Sequence[Array]) -> list[float]:
    if not vectors:
        return []
    if len(vectors) > 1 and len({vector.dtype for vector in vectors}) > 1:
        vectors = [vector.astype("float64", copy=False) for vector in vectors]
    joined = vectors[0] if len(vectors) == 1 else nd.concat(*vectors, dim=0)
    values: list[float] = joined.asnumpy().tolist()
    return values
