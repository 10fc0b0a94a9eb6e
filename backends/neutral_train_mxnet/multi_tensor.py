"""MXNet's multi-tensor SGD operator, from which the update rules and the EMA are built."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from mxnet import autograd, nd

from neutral_train.backend.contracts import Array

_MOST_ARRAYS_PER_CALL = 60  # MXNet's limit. It does not check.
_CALL_COST = 30_000  # In elements: about what the kernel gets through while Python makes a call.

ShapeAndType = tuple[tuple[int, ...], Any]  # An array's shape and type.


class SGDUpdate(NamedTuple):
    """weight -= lr * (direction + decay * weight)"""

    weight: Array
    direction: Array
    lr: float
    decay: float = 0.0


def flush_subnormal(scalar: float) -> float:
    """MXNet's operators refuse a scalar that is subnormal in float32."""
    return scalar if abs(scalar) > 1e-30 else 0.0


@functools.lru_cache(maxsize=32)
def split_into_calls(kinds: tuple[ShapeAndType, ...]) -> list[list[int]]:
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


def apply_sgd_call(call: Sequence[SGDUpdate]) -> None:
    """Apply updates that `split_into_calls` has put together."""
    if call[0].weight.dtype is np.float64:  # The operators would round `lr` to float32.
        with autograd.pause():
            for weight, direction, lr, decay in call:
                weight -= lr * (direction + decay * weight)
    elif len(call) == 1:
        weight, direction, lr, decay = call[0]
        nd.sgd_update(weight, direction, lr=flush_subnormal(lr), wd=decay, out=weight)
    else:
        nd.multi_sgd_update(
            *(array for update in call for array in update[:2]),
            lrs=[flush_subnormal(update.lr) for update in call],
            wds=[update.decay for update in call],
            num_weights=len(call),
            out=[update.weight for update in call],
        )


def apply_sgd(updates: Sequence[SGDUpdate]) -> None:
    for call in split_into_calls(tuple((d.weight.shape, d.weight.dtype) for d in updates)):
        apply_sgd_call([updates[index] for index in call])
