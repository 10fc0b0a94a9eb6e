"""The named losses."""

from collections.abc import Callable

import torch
from torch.nn import functional

from neutral_train.backend.helpers import check_labels, check_same_shape, label_shape
from neutral_train_torch.arrays import widen

Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def cross_entropy(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    output = widen(output)
    shape = label_shape(output.shape, target.shape)
    if shape is None:
        return functional.cross_entropy(output, target.to(output.dtype))
    if target.dtype is not torch.int64 or target.shape != shape:
        if target.is_floating_point() and target.is_cpu:
            check_labels(widen(target).numpy(force=True), output.shape[1])
        target = target.long().reshape(shape)
    try:
        return functional.cross_entropy(output, target)
    except IndexError:
        check_labels(target.numpy(force=True), output.shape[1])
        raise


def _elementwise(name: str, function: Loss) -> Loss:
    def loss(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        check_same_shape(name, output.shape, target.shape)
        output = widen(output)
        return function(output, target.to(output.dtype).reshape(output.shape))

    return loss


LOSSES: dict[str, Loss] = {
    "cross_entropy": cross_entropy,
    "mse": _elementwise("mse", functional.mse_loss),
    "l1": _elementwise("l1", functional.l1_loss),
    "bce_with_logits": _elementwise("bce_with_logits", functional.binary_cross_entropy_with_logits),
}
