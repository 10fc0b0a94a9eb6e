"""An optimizer's step without PyTorch's wrapper, whose cost shows on a small model."""

from importlib import import_module
from typing import Any

import torch

from neutral_train_torch import direct_sgd

_BASE = import_module("torch.optim.optimizer")  # The package hides this name.
_WRAPPER_CODE = _BASE.Optimizer.profile_hook_step(print).__code__


def step(optimizer: Any) -> None:
    """The wrapper calls hooks and tells the profiler. It is left out only if it has no work.

    A name that another release of PyTorch lacks counts as work.
    """
    method, own = type(optimizer).step, vars(optimizer)
    if (
        getattr(method, "__code__", None) is not _WRAPPER_CODE
        or "step" in own  # A scheduler, or the user, has wrapped it again.
        or own.get("_optimizer_step_pre_hooks", True)
        or own.get("_optimizer_step_post_hooks", True)
        or getattr(_BASE, "_global_optimizer_pre_hooks", True)
        or getattr(_BASE, "_global_optimizer_post_hooks", True)
        or getattr(torch.autograd.profiler, "_is_profiler_enabled", True)
    ):
        optimizer.step()
    elif not (type(optimizer) is torch.optim.SGD and direct_sgd.try_step(optimizer)):
        method.__wrapped__(optimizer)
