"""The kernels of `torch.optim.SGD` without its Python, which on a small model costs as much."""

from typing import Any

import torch

_SETTINGS = ("weight_decay", "momentum", "lr", "dampening", "nesterov")


def try_step(optimizer: Any) -> bool:
    """Give the bits that `optimizer.step` would. For any but the usual case, return False."""
    work = [_arrays(group, optimizer.state) for group in optimizer.param_groups]
    if None in work or hasattr(optimizer, "found_inf"):
        return False
    with torch.no_grad():
        for group, arrays in zip(optimizer.param_groups, work, strict=True):
            if arrays and arrays[0]:
                (_fused if group["fused"] else _one_by_one)(group, *arrays)
    return True


def _arrays(group: dict[str, Any], state: Any) -> tuple[list[Any], list[Any], list[Any]] | None:
    if group["maximize"] or group["differentiable"] or group["foreach"]:
        return None
    if any(isinstance(group[name], torch.Tensor) for name in _SETTINGS):
        return None
    weights, gradients, buffers = [], [], []
    for weight in group["params"]:
        if (gradient := weight.grad) is None:
            continue
        if type(weight) is not torch.nn.Parameter or not weight.is_cpu or gradient.is_sparse:
            return None
        weights.append(weight)
        gradients.append(gradient)
        if group["momentum"]:
            buffers.append(state[weight].get("momentum_buffer"))
            if buffers[-1] is None:
                return None
    return weights, gradients, buffers


def _fused(group: dict[str, Any], weights: Any, gradients: Any, buffers: Any) -> None:
    settings = {name: group[name] for name in _SETTINGS}
    torch._fused_sgd_(weights, gradients, buffers, **settings, maximize=False, is_first_step=False)


def _one_by_one(group: dict[str, Any], weights: Any, gradients: Any, buffers: Any) -> None:
    """On a CPU each of these calls is a loop over the same kernel."""
    if group["weight_decay"]:
        gradients = torch._foreach_add(gradients, weights, alpha=group["weight_decay"])
    if buffers:
        torch._foreach_mul_(buffers, group["momentum"])
        torch._foreach_add_(buffers, gradients, alpha=1 - group["dampening"])
        gradients = (
            torch._foreach_add(gradients, buffers, alpha=group["momentum"])
            if group["nesterov"]
            else buffers
        )
    torch._foreach_add_(weights, gradients, alpha=-group["lr"])
