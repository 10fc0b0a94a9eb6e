"""MXNet's multi-array SGD operator, as a building block."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from mxnet import nd

from neutral_train.backend.contracts import Array

_MOST_ARRAYS_PER_CALL = 60  # MXNet's limit. It does not check.
_CALL_COST = 30_000  # In elements: about what the kernel gets through while Python makes a call.

Kind = tuple[tuple[int, ...], Any]  # An array's shape and type.


class Descent(NamedTuple):
    """weight -= lr * (direction + decay * weight)"""

    weight: Array
    direction: Array
    lr: float
    decay: float = 0.0


def representable(scalar: float) -> float:
    """MXNet's operators refuse a scalar that is subnormal in float32."""
    return scalar if abs(scalar) > 1e-30 else 0.0


@functools.lru_cache(maxsize=32)
def split_into_calls(kinds: tuple[Kind, ...]) -> list[list[int]]:
    """Sort the positions of arrays into lists for the multi-array operators.

    Their kernel is half as fast as that for one array, and visits every array of a call as often as
    the largest has elements. So an array joins only where that wastes less than a call would cost.
    """
    calls: list[list[int]] = []
    largest, call_type = 0, None
    for index in sorted(range(len(kinds)), key=lambda index: -math.prod(kinds[index][0])):
        size, dtype = math.prod(kinds[index][0]), np.dtype(kinds[index][1])
        fits = calls and len(calls[-1]) < _MOST_ARRAYS_PER_CALL and largest - size / 2 <= _CALL_COST
        if not fits or dtype != call_type:
            calls.append([])
            largest, call_type = size, dtype
        calls[-1].append(index)
    return calls


def descend_together(call: Sequence[Descent]) -> None:
    if len(call) == 1:
        weight, direction, lr, decay = call[0]
        nd.sgd_update(weight, direction, lr=representable(lr), wd=decay, out=weight)
        return
    nd.multi_sgd_update(
        *(array for descent in call for array in descent[:2]),
        lrs=[representable(descent.lr) for descent in call],
        wds=[descent.decay for descent in call],
        num_weights=len(call),
        out=[descent.weight for descent in call],
    )


def descend(descents: Sequence[Descent]) -> None:
    for call in split_into_calls(tuple((d.weight.shape, d.weight.dtype) for d in descents)):
        descend_together([descents[index] for index in call])
