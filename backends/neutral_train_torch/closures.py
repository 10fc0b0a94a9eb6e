"""Steps an optimizer that may evaluate the loss itself, as LBFGS and SAM do.

Nothing tells such an optimizer from one that merely accepts a closure, so each gets one. A first
call at the weights that the gradients belong to is answered without running the model again.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from neutral_train.backend.contracts import Optimizer
from neutral_train.backend.helpers import leaves
from neutral_train.errors import UsageError


def takes_closure(native: torch.optim.Optimizer) -> bool:
    step = type(native).step
    closure = inspect.signature(step).parameters.get("closure")
    if closure is None:
        return False
    return closure.default is closure.empty or not step.__module__.startswith("torch.")


class ClosureSteps:
    def __init__(self) -> None:
        self._evaluates_again: bool | None = None  # Not known before the first step.

    def step(self, optimizer: Optimizer, loss: float, evaluate: Callable[[], float]) -> None:
        parameters = [p for p in optimizer.parameters() if not is_lazy(p) and p.grad is not None]
        before, num_calls = _fingerprint(parameters), 0

        def closure() -> torch.Tensor:
            nonlocal num_calls
            num_calls += 1
            if num_calls == 1 and _is_unchanged(parameters, before):
                return torch.tensor(loss, dtype=torch.float64)
            self._evaluates_again = True
            return torch.tensor(evaluate(), dtype=torch.float64)

        with self._undone_on_failure(optimizer, parameters):
            optimizer.native.step(closure=closure)

    @contextmanager
    def _undone_on_failure(
        self, optimizer: Optimizer, parameters: Sequence[torch.Tensor]
    ) -> Iterator[None]:
        # Most never evaluate again, and must not need the device's memory for a copy.
        device = "cpu" if self._evaluates_again is None else None
        backup = None
        if self._evaluates_again is not False:
            backup = _copy([optimizer.state(), list(parameters)], device)
        groups = [dict(group) for group in optimizer.native.param_groups]
        self._evaluates_again = bool(self._evaluates_again)
        try:
            yield
        except Exception as error:
            if backup is None and self._evaluates_again:
                raise UsageError(
                    f"{optimizer.kind} has failed in the middle of its step, and the weights may "
                    "be those of a trial. Resume from the last checkpoint."
                ) from error
            if backup is not None:
                optimizer.load_state(backup[0])
                for parameter, values in zip(parameters, backup[1], strict=True):
                    parameter.detach().copy_(values)
                for group, settings in zip(optimizer.native.param_groups, groups, strict=True):
                    group.update(settings)
            raise


def _copy(tree: Any, device: str | None) -> Any:
    tensors = filter(torch.is_tensor, leaves(tree))
    return deepcopy(tree, {id(t): t.detach().to(device or t.device, copy=True) for t in tensors})


@torch.no_grad()
def _fingerprint(parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Version counters would miss a change that is made through `.data`."""
    if not parameters:
        return []
    norms = torch._foreach_norm(list(parameters))
    devices = dict.fromkeys(norm.device for norm in norms)
    return [torch.stack([norm for norm in norms if norm.device == each]) for each in devices]


def _is_unchanged(parameters: Sequence[torch.Tensor], before: list[torch.Tensor]) -> bool:
    has_gradients = all(parameter.grad is not None for parameter in parameters)
    return has_gradients and all(map(torch.equal, _fingerprint(parameters), before))
