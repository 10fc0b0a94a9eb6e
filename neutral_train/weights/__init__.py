"""Working with a model's weights, on any backend."""

from neutral_train.weights._parameters import (
    freeze_module,
    get_trainable_parameters,
    set_value,
    unfreeze_module,
)

__all__ = ["freeze_module", "get_trainable_parameters", "set_value", "unfreeze_module"]
