"""The step's one transfer to the host."""

from collections.abc import Sequence

import numpy as np
from mxnet import nd

from neutral_train.backend.contracts import Array
from neutral_train_mxnet._arrays import host_view, is_on_host

_LARGE = 50_000  # Elements. From here on NumPy is faster than MXNet's loop on a CPU.


def read_with_squares(
    scalars: Sequence[Array], arrays: Sequence[Array], num_exact: int
) -> tuple[list[float], list[float]]:
    """Return the values of `scalars`, and each array's sum of squares.

    On a CPU `multi_sum_sq` is a plain float32 running sum, 0.2% off at two million elements. There
    the first `num_exact` arrays, and the large ones, are summed in place by NumPy instead.
    """
    on_host = bool(arrays) and is_on_host(arrays[0])
    in_place: list[int] = []
    by_type: dict[object, list[int]] = {}
    for index, array in enumerate(arrays):
        if on_host and (index < num_exact or array.size > _LARGE):
            in_place.append(index)
        else:
            by_type.setdefault(array.dtype, []).append(index)
    sums = [
        nd.multi_sum_sq(*(arrays[index] for index in indices), num_arrays=len(indices))
        for indices in by_type.values()
    ]
    numbers = _transfer([*scalars, *sums])
    queued = [index for indices in by_type.values() for index in indices]
    squares = dict(zip(queued, numbers[len(scalars) :], strict=True))
    for index in in_place:
        flat = host_view(arrays[index]).ravel()
        wide = np.float64 if index < num_exact or flat.dtype == np.float16 else None
        squares[index] = float(np.einsum("i,i", flat, flat, dtype=wide))
    return numbers[: len(scalars)], [squares[index] for index in range(len(arrays))]


def _transfer(vectors: Sequence[Array]) -> list[float]:
    if not vectors:
        return []
    if len({vector.dtype for vector in vectors}) > 1:
        vectors = [vector.astype("float64", copy=False) for vector in vectors]
    joined = vectors[0] if len(vectors) == 1 else nd.concat(*vectors, dim=0)
    values: list[float] = joined.asnumpy().tolist()
    return values
