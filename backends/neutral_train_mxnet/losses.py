"""The named losses, by PyTorch's definitions. Gluon's own differ: its L2 loss is half of MSE."""

import functools
import math
from collections.abc import Callable
from typing import Any

from mxnet import is_np_shape, nd, sym

from neutral_train.backend.contracts import Array
from neutral_train.backend.helpers import IGNORED_LABEL, check_labels, check_same_shape, label_shape
from neutral_train_mxnet.arrays import widen
from neutral_train_mxnet.host_views import host_view, is_on_host
from neutral_train_mxnet.numpy_mode import is_numpy, on_classic_views

Loss = Callable[[Array, Array], Array]


def cross_entropy(output: Array, target: Array) -> Array:
    output = widen(output)
    logits_shape, target_shape = output.shape, target.shape
    shape, num_classes = label_shape(logits_shape, target_shape), logits_shape[1]
    if shape is None:
        return -(nd.log_softmax(output, axis=1) * target.astype(output.dtype)).sum(axis=1).mean()
    if target_shape != shape:
        target = target.reshape(shape)
    # `pick` silently clamps a label that is out of range, so each path checks for itself.
    if is_on_host(target):
        check_labels(labels := host_view(target), num_classes)
        if IGNORED_LABEL not in labels:
            return _mean_cross_entropy(is_np_shape())(output, target)
    picked = _picked(nd, output, target)
    return _mean_of_counted(picked, target.astype(output.dtype), num_classes)


def _picked(operators: Any, output: Array, target: Array) -> Array:
    return operators.pick(operators.log_softmax(output, axis=1), target, axis=1)


@functools.cache
def _mean_cross_entropy(for_numpy_shapes: bool) -> Loss:
    """One call in place of four, each of which costs more than its work on a small batch."""
    graph: Loss = nd.CachedOp(-_picked(sym, sym.var("output"), sym.var("target")).mean())
    return graph


def _mean_of_counted(picked: Array, labels: Array, num_classes: int) -> Array:
    """Needs no read from the device: a label that is out of range makes the loss NaN."""
    counted = labels != IGNORED_LABEL
    in_range = (labels >= 0) * (labels < num_classes)
    otherwise = nd.where(counted, nd.ones_like(labels) * math.nan, nd.zeros_like(labels))
    return -nd.where(in_range, picked, otherwise).sum() / counted.sum()


def _bce_with_logits(output: Array, target: Array) -> Array:
    # softrelu is log(1 + exp(x)). This form has the right gradient at x = 0 too.
    return nd.Activation(output, act_type="softrelu") - output * target


def _elementwise(name: str, function: Loss) -> Loss:
    def loss(output: Array, target: Array) -> Array:
        check_same_shape(name, output.shape, target.shape)
        output = widen(output)
        target = target.astype(output.dtype, copy=False)
        if target.shape != output.shape:
            target = target.reshape(output.shape)
        return function(output, target).mean()

    return loss


def _in_both_modes(loss: Loss) -> Loss:
    viewed = on_classic_views(loss)

    @functools.wraps(loss)
    def scalar(output: Array, target: Array) -> Array:
        value = viewed(output, target)
        return value.reshape(()) if is_numpy(value) else value

    return scalar


_CLASSIC: dict[str, Loss] = {
    "cross_entropy": cross_entropy,
    "mse": _elementwise("mse", lambda output, target: (output - target).square()),
    "l1": _elementwise("l1", lambda output, target: (output - target).abs()),
    "bce_with_logits": _elementwise("bce_with_logits", _bce_with_logits),
}
LOSSES = {name: _in_both_modes(loss) for name, loss in _CLASSIC.items()}
