"""Steps an optimizer that evaluates the loss itself, as LBFGS and SAM do.

A first call of the closure at the weights that the gradients belong to is answered without running
the model again. So it does not matter whether the optimizer expects gradients to be there already.
"""

import inspect
import re
import traceback
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch

from neutral_train.backend.contracts import Optimizer
from neutral_train.backend.helpers import leaves


def needs_closure(native: torch.optim.Optimizer) -> bool | None:
    """Return None where only a step can tell: most optimizers accept one, and few need it."""
    step = type(native).step
    if (closure := inspect.signature(step).parameters.get("closure")) is None:
        return False
    if closure.default is closure.empty or re.search("SAM|Sharpness", type(native).__name__):
        return True
    return False if step.__module__.startswith("torch.") else None


def asks_for_closure(error: Exception) -> bool:
    """By its message, or by the line of a bare `assert`."""
    line = traceback.extract_tb(error.__traceback__)[-1].line or ""
    return "closure" in f"{error!r} {line * line.startswith('assert')}".lower()


def step_with_closure(optimizer: Optimizer, loss: float, evaluate: Callable[[], float]) -> None:
    parameters = [p for p in optimizer.parameters() if p.grad is not None]
    state, weights = _copy([optimizer.state(), parameters])
    groups = [dict(group) for group in optimizer.native.param_groups]
    gradients, num_calls = _gradient_marks(parameters), 0

    def closure() -> torch.Tensor:
        nonlocal num_calls
        num_calls += 1
        is_known = num_calls == 1 and gradients == _gradient_marks(parameters)
        is_known = is_known and all(map(torch.equal, parameters, weights))
        return torch.tensor(loss if is_known else evaluate(), dtype=torch.float64)

    try:
        optimizer.native.step(closure=closure)
    except Exception:
        optimizer.load_state(state)
        for parameter, values in zip(parameters, weights, strict=True):
            parameter.detach().copy_(values)
        for group, settings in zip(optimizer.native.param_groups, groups, strict=True):
            group.update(settings)
        raise


def _copy(tree: Any) -> Any:
    tensors = filter(torch.is_tensor, leaves(tree))
    return deepcopy(tree, {id(tensor): tensor.detach().clone() for tensor in tensors})


def _gradient_marks(parameters: list[torch.Tensor]) -> list[Any]:
    return [p.grad is not None and (id(p.grad), p.grad._version) for p in parameters]
