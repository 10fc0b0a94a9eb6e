"""What PyTorch's losses take their mean over."""

import inspect
import math
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn import functional

from neutral_train.backend.contracts import Reduction
from neutral_train_torch.arrays import TorchArrays

_BY_CLASS = (nn.CrossEntropyLoss, nn.NLLLoss)
_BY_ELEMENT = (
    *(nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss),
    *(nn.BCELoss, nn.BCEWithLogitsLoss, nn.KLDivLoss, nn.PoissonNLLLoss),
)
_AS_CLASSES: dict[Any, Any] = {
    functional.cross_entropy: nn.CrossEntropyLoss,
    functional.nll_loss: nn.NLLLoss,
    functional.mse_loss: nn.MSELoss,
    functional.l1_loss: nn.L1Loss,
    functional.smooth_l1_loss: nn.SmoothL1Loss,
    functional.huber_loss: nn.HuberLoss,
    functional.binary_cross_entropy: nn.BCELoss,
    functional.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
}


def reduction_of(loss: Any) -> Reduction:
    function, keywords = (loss.func, loss.keywords) if isinstance(loss, partial) else (loss, {})
    if inspect.isfunction(function) and function in _AS_CLASSES:
        loss = _AS_CLASSES[function](**keywords)
    kind = getattr(loss, "reduction", None) if isinstance(loss, nn.modules.loss._Loss) else None
    if kind == "mean" and isinstance(loss, _BY_CLASS):
        return Reduction(partial(_weight_of_labels, loss))
    if kind == "mean" and isinstance(loss, _BY_ELEMENT):
        return Reduction(lambda target: math.prod(target.shape))
    return Reduction(is_sum=kind == "sum")


def _weight_of_labels(loss: nn.CrossEntropyLoss | nn.NLLLoss, target: Any) -> float:
    values = _on_host(target)
    if values.dtype.kind == "f":  # Probabilities, of which none is ignored.
        return values.size
    labels = values[values != loss.ignore_index]
    return len(labels) if loss.weight is None else float(_on_host(loss.weight)[labels].sum())


def _on_host(array: Any) -> NDArray[Any]:
    if isinstance(array, torch.Tensor):
        return TorchArrays().to_numpy(array)
    return np.asarray(array)
