"""Switches dropout off, in layers and in functional calls."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.nn import functional

from neutral_train.backend.helpers import attribute

_FUNCTIONS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[list[float]]:
    rates: list[float] = []
    attend = functional.scaled_dot_product_attention

    def passing(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        rates.extend([p] if training and p else [])
        return input

    def attend_to_all(
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        rates.extend([dropout_p] if dropout_p else [])
        return attend(query, key, value, attn_mask, 0.0, *args, **kwargs)

    with ExitStack() as undo:
        for name in _FUNCTIONS:
            undo.enter_context(attribute(functional, name, passing))
        undo.enter_context(attribute(functional, "scaled_dot_product_attention", attend_to_all))
        for layer in model.modules():
            if isinstance(layer, nn.RNNBase):
                undo.enter_context(attribute(layer, "dropout", 0.0))
        yield rates
