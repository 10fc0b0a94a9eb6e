"""The settings of layers and optimizers, for the record of an experiment."""

import re
from typing import Any

import torch
from torch import nn

_BOOKKEEPING = frozenset(vars(nn.Module()))
_NO_SETTINGS = ("params", "param_names", "lr", "initial_lr", "foreach", "fused", "capturable")
# The rest of TorchScript's code names devices, shapes and generated classes.
_CALLS_AND_FACTORS = re.compile(r"torch\.\w+\(|\d+\.\d+")


def layer_attributes(layer: nn.Module) -> dict[str, Any]:
    attributes = {name: value for name, value in vars(layer).items() if name not in _BOOKKEEPING}
    if type(layer).__bases__[0].__name__ == "FSDPModule":  # A run may resume without sharding.
        attributes["type"] = type(layer).__bases__[-1].__name__
    if isinstance(layer, nn.modules.batchnorm._BatchNorm):  # A script swaps it for several ranks.
        attributes["type"] = "BatchNorm"
    if isinstance(layer, torch.jit.ScriptModule):
        attributes["type"] = getattr(layer, "original_name", "ScriptModule")
        attributes["graph"] = " ".join(_CALLS_AND_FACTORS.findall(getattr(layer, "code", "")))
    return attributes | _constants(layer)


def _constants(layer: nn.Module) -> dict[str, Any]:
    """A loss's class weights, or a temperature. Other buffers may be statistics, or be drawn."""
    if isinstance(layer, nn.modules.loss._Loss):
        return dict(layer._buffers)
    if type(layer).__module__.startswith("torch."):
        return {}
    buffers = layer.named_buffers(recurse=False)
    return {name: each for name, each in buffers if each.is_floating_point() and not each.dim()}


def optimizer_settings(native_optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    attributes = vars(native_optimizer).items()
    own = {n: v for n, v in attributes if type(v) in (int, float) and n[0] != "_"}
    return own | {
        f"group {n}": {"size": len(group["params"]), "shapes": str(_shapes(group["params"]))}
        | {key: value for key, value in group.items() if key not in _NO_SETTINGS}
        for n, group in enumerate(native_optimizer.param_groups)
    }


def _shapes(parameters: list[torch.Tensor]) -> list[tuple[int, ...]]:
    return sorted(tuple(each.shape) for each in parameters if not nn.parameter.is_lazy(each))
