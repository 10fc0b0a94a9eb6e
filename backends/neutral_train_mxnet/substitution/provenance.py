"""What the rules need to know of where an array came from."""

from collections.abc import Sequence
from typing import Any

from mxnet import MXNetError, autograd

from neutral_train.backend.contracts import Array
from neutral_train_mxnet.substitution.heads import Prediction


def prediction_in(array: Array) -> Prediction | None:
    return getattr(array.handle, "prediction", None)


def tag_predictions(outputs: Any, marks: Sequence[Prediction | None]) -> None:
    for array, mark in zip(listed(outputs), marks, strict=False):
        if mark is not None:
            array.handle.prediction = mark  # An NDArray itself takes no attributes.


def listed(arrays: Any) -> Sequence[Array]:
    return arrays if isinstance(arrays, (list, tuple)) else [arrays]


def is_leaf(array: Array) -> bool:
    if array.grad is not None:
        return True
    try:
        return autograd.get_symbol(array).get_children() is None
    except MXNetError:  # It is in no recorded graph.
        return True
