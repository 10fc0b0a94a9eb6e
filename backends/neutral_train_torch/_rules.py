"""Builds PyTorch's own optimizers from `nt.optim` specs, on the fastest kernels that fit."""

import dataclasses
from typing import Any

import torch

from neutral_train import optim
from neutral_train.backend.contracts import Model
from neutral_train.errors import UsageError

_RULES: dict[type, Any] = {optim.SGD: torch.optim.SGD, optim.Adam: torch.optim.Adam}


def build_optimizer(spec: optim.OptimizerSpec, model: Model) -> torch.optim.Optimizer:
    rule = next((_RULES[kind] for kind in type(spec).__mro__ if kind in _RULES), None)
    if rule is None:
        raise UsageError(f"The PyTorch backend has no rule for {type(spec).__name__}.")
    module = model.unwrapped
    parameters = list(module.parameters())
    if not parameters:
        raise UsageError(
            "The model has no parameters. Layers kept in a plain list are not registered: "
            "use nn.ModuleList."
        )
    settings = {field.name: getattr(spec, field.name) for field in dataclasses.fields(spec)}
    optimizer: torch.optim.Optimizer = rule(parameters, **settings, fused=_can_fuse(module) or None)
    return optimizer


def _can_fuse(module: torch.nn.Module) -> bool:
    has_sparse_gradients = any(getattr(layer, "sparse", None) is True for layer in module.modules())
    return not has_sparse_gradients and all(
        parameter.dtype in (torch.float32, torch.float64)
        and parameter.device.type in ("cpu", "cuda")
        for parameter in module.parameters()
    )
