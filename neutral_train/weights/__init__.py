"""Working with a model's weights, on any backend."""

from neutral_train.weights.export import export_weights
from neutral_train.weights.loading import LoadReport, load_weights
from neutral_train.weights.onnx import export_onnx
from neutral_train.weights.parameters import (
    freeze_module,
    get_trainable_parameters,
    set_value,
    unfreeze_module,
)

__all__ = [
    "LoadReport",
    "export_onnx",
    "export_weights",
    "freeze_module",
    "get_trainable_parameters",
    "load_weights",
    "set_value",
    "unfreeze_module",
]
