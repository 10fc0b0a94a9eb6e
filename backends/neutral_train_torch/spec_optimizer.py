"""Builds PyTorch's own optimizers from `nt.optim` specs, on the fastest kernels that fit."""

from typing import Any

import torch

from neutral_train import optim
from neutral_train.backend.contracts import Model
from neutral_train.backend.helpers import parameter_groups
from neutral_train.errors import UsageError
from neutral_train_torch.dtensors import is_dtensor

_RULES: dict[type, Any] = {
    optim.SGD: torch.optim.SGD,
    optim.Adam: torch.optim.Adam,
    optim.AdamW: torch.optim.AdamW,
    optim.RMSprop: torch.optim.RMSprop,
}


def build_optimizer(spec: optim.OptimizerSpec, model: Model) -> torch.optim.Optimizer:
    rule = next((_RULES[kind] for kind in type(spec).__mro__ if kind in _RULES), None)
    if rule is None:
        raise UsageError(f"The PyTorch backend has no rule for {type(spec).__name__}.")
    parameters = model.parameters()
    if not parameters:
        raise UsageError(
            "The model has no parameters. Layers kept in a plain list are not registered: "
            "use nn.ModuleList."
        )
    groups = [
        {
            "params": [parameters[name].native for name in group.names],
            "lr": group.lr,
            "weight_decay": group.weight_decay,
        }
        for group in parameter_groups(spec, parameters)
    ]
    settings = {name: value for name, value in vars(spec).items() if name != "groups"}
    can_fuse = rule is not torch.optim.RMSprop and _can_fuse(model.unwrapped)
    are_sharded = {is_dtensor(each.native) for each in parameters.values()}
    if len(are_sharded) > 1:
        settings["foreach"] = False  # No kernel takes sharded and whole weights together.
    else:
        can_fuse &= not (rule is torch.optim.SGD and True in are_sharded)  # DTensor lacks that one.
        settings["fused" if can_fuse else "foreach"] = True
    optimizer: torch.optim.Optimizer = rule(groups, **settings)
    return optimizer


def _can_fuse(module: torch.nn.Module) -> bool:
    has_sparse_gradients = any(getattr(layer, "sparse", None) is True for layer in module.modules())
    return not has_sparse_gradients and all(
        parameter.dtype in (torch.float32, torch.float64)
        and parameter.device.type in ("cpu", "cuda")
        for parameter in module.parameters()
    )
