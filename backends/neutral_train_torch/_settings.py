"""The settings of layers and optimizers, for the record of an experiment."""

from typing import Any

import torch
from torch import nn

_BOOKKEEPING = frozenset(vars(nn.Module()))
_NO_SETTINGS = ("params", "param_names", "lr", "initial_lr", "foreach", "fused", "capturable")


def layer_attributes(layer: nn.Module) -> dict[str, Any]:
    attributes = {name: value for name, value in vars(layer).items() if name not in _BOOKKEEPING}
    if isinstance(layer, nn.modules.batchnorm._BatchNorm):  # A script swaps it for several ranks.
        attributes["type"] = "BatchNorm"
    if isinstance(layer, torch.jit.ScriptModule):
        attributes["type"] = getattr(layer, "original_name", "ScriptModule")
    return attributes


def optimizer_settings(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    return {
        f"group {n}": {"size": len(group["params"])}
        | {key: value for key, value in group.items() if key not in _NO_SETTINGS}
        for n, group in enumerate(optimizer.param_groups)
    }
