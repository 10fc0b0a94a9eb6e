"""Training and evaluation mode, for models of which only a part trains."""

from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace

import torch
from torch import nn


def is_held(layer: nn.Module) -> bool:
    return getattr(vars(layer).get("train"), "func", None) is getattr


def hold_in_evaluation_mode(layer: nn.Module, held: bool) -> None:
    """`eval()` alone would be undone by the next `train()`, so that is made to do nothing.

    Only built-ins are used, so the model still scripts, and pickles without this library.
    """
    if held:
        layer.training = False
        vars(layer)["train"] = partial(getattr, SimpleNamespace(layer=layer), "layer")
    elif is_held(layer):
        del vars(layer)["train"]


def parts_left_in_evaluation_mode(
    module: nn.Module, is_trained: Callable[[torch.Tensor], bool]
) -> Iterator[nn.Module]:
    """Yield what the user has switched off inside a model that is in training mode.

    A part of several layers with weights to train does not count: `from_pretrained` gives those.
    """
    for child in module.children() if module.training else ():
        if child.training:
            yield from parts_left_in_evaluation_mode(child, is_trained)
        elif not (child._modules and any(map(is_trained, child.parameters()))):
            yield child
