"""Gradients and the update."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from neutral_train.backend.contracts import Optimizer, Reading
from neutral_train.backend.helpers import name_extra_parameters
from neutral_train.errors import UsageError
from neutral_train_torch.arrays import as_tensors
from neutral_train_torch.closures import asks_for_closure, needs_closure, step_with_closure
from neutral_train_torch.optimizer_state import OptimizerState
from neutral_train_torch.rates import TorchRates


class TorchOptimizer(Optimizer):
    native: torch.optim.Optimizer

    def __init__(self, native: torch.optim.Optimizer, module: torch.nn.Module) -> None:
        self.rates = TorchRates(native)
        self.native = native
        self.kind = type(native).__name__
        self._module = module
        self._norm_type = torch.float32
        for group in native.param_groups:
            if group.get("fused") and not all(map(_fills_its_memory, group["params"])):
                group["fused"] = False
        self._state = OptimizerState(native)
        self._needs_closure = needs_closure(native)
        self.takes_closure = self._needs_closure is not False
        self._index_parameters()
        if len(self._outside) == len(self._named):
            raise UsageError(
                "None of the optimizer's parameters belongs to the model. Build the optimizer "
                "from model.parameters(), after any copy or replacement of the model."
            )

    def _index_parameters(self) -> None:
        """Name the optimizer's parameters, in the model's order so that norms sum alike."""
        held = [p for group in self.native.param_groups for p in group["params"]]
        remaining = dict.fromkeys(held)
        self._named: dict[str, torch.Tensor] = {}
        for name, parameter in self._module.named_parameters():
            if parameter in remaining:
                self._named[name] = parameter
                del remaining[parameter]
        self._outside = name_extra_parameters(remaining)
        self._named.update(self._outside)
        self._num_groups = len(self.native.param_groups)

    def _parameters(self) -> dict[str, torch.Tensor]:
        if len(self.native.param_groups) != self._num_groups:
            self._index_parameters()
        return self._named

    def parameters(self) -> list[torch.Tensor]:
        return list(self._parameters().values())

    def _gradients(self) -> list[torch.Tensor]:
        gradients = [parameter.grad for parameter in self._parameters().values()]
        return [_values(g) if g.is_sparse else g for g in gradients if g is not None]

    def backward(self, loss: torch.Tensor, factor: float) -> None:
        if not loss.requires_grad:
            raise UsageError(
                "The loss does not depend on any trainable parameter. Look for detach(), item(), "
                "no_grad() or a model that is frozen throughout."
            )
        if factor:
            loss.backward(None if factor == 1 else torch.full_like(loss, factor))
            return
        with ExitStack() as hooks:  # DistributedDataParallel needs the pass all the same.
            for parameter in {*self._module.parameters(), *self.parameters()}:
                if parameter.requires_grad and not is_lazy(parameter):
                    hooks.enter_context(parameter.register_hook(torch.zeros_like))
            loss.backward(torch.zeros_like(loss))

    def hold_gradients(self, scalars: Sequence[torch.Tensor]) -> list[float]:
        return _numbers(scalars)

    def take_gradients(self) -> dict[str, torch.Tensor]:
        gradients = {name: p.grad for name, p in self._parameters().items() if p.grad is not None}
        self.zero_gradients()
        return gradients

    def add_gradients(self, gradients: Mapping[str, torch.Tensor]) -> None:
        for name, gradient in gradients.items():
            parameter = self._named[name]
            parameter.grad = gradient if parameter.grad is None else gradient + parameter.grad

    def settle_gradients(self, factor: float) -> None:
        if factor != 1 and (gradients := self._gradients()):
            torch._foreach_mul_(gradients, factor)

    def read(
        self, scalars: Sequence[torch.Tensor], watched: Mapping[str, torch.Tensor], clipping: bool
    ) -> Reading:
        gradients = self._gradients()
        arrays = [*gradients, *watched.values()]
        norms = list(torch._foreach_norm(arrays)) if arrays else []
        if clipping and gradients:
            # On the device and in this order, to give the bits of `clip_grad_norm_`.
            norms.append(torch.linalg.vector_norm(_stack(norms[: len(gradients)])))
            self._norm_type = norms[-1].dtype
        numbers = _numbers([*scalars, *norms])
        values, sizes = numbers[: len(scalars)], numbers[len(scalars) :]
        norm = sizes.pop() if clipping and gradients else math.hypot(*sizes[: len(gradients)])
        names = (name for name, p in self._named.items() if p.grad is not None)
        return Reading.from_norms(values, norm, sizes, names, watched)

    def clip_by_norm(self, max_norm: float, norm: float) -> None:
        # In the precision and the order of `clip_grad_norm_`, to give its bits.
        real = np.float64 if self._norm_type == torch.float64 else np.float32
        factor = real(1) / (real(norm) + real(1e-6)) * real(max_norm)
        self.settle_gradients(min(float(factor), 1.0))

    def clip_by_value(self, limit: float) -> None:
        for gradient in self._gradients():
            gradient.clamp_(-limit, limit)

    def step(self) -> None:
        if self.kind == "SGD" and len(self.native.state) < len(self._named):
            self._start_momentum()
        self.native.step()

    def step_with_closure(self, loss: float, evaluate: Callable[[], float]) -> None:
        if self._needs_closure is None:
            try:
                self.step()
            except Exception as error:
                if not asks_for_closure(error):
                    raise
                self._needs_closure = True
            else:
                self.takes_closure = False
        if self._needs_closure:
            step_with_closure(self, loss, evaluate)

    def _start_momentum(self) -> None:
        """Fused SGD refuses a parameter whose first gradient comes later than the others'."""
        state = self.native.state
        for group in self.native.param_groups:
            if group.get("fused") and group["momentum"] and not group["dampening"]:
                for parameter in group["params"]:
                    if parameter.grad is not None and parameter not in state:
                        state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

    def zero_gradients(self) -> None:
        for parameter in self._parameters().values():
            parameter.grad = None

    def state(self) -> dict[str, Any]:
        return self._state.read(self._parameters()) | {"outside": self._outside}

    def adam_betas(self) -> Sequence[float] | None:
        return self.native.defaults.get("betas")

    def from_portable_state(self, slots: dict[str, Any], rate: float, step: int) -> dict[str, Any]:
        counted = {
            name: own | ({"step": np.array(own["step"], np.float32)} if "step" in own else {})
            for name, own in slots.items()
        }
        return super().from_portable_state(counted, rate, step)

    def state_names(self) -> set[str]:
        return set(self._parameters())

    def load_state(self, state: Mapping[str, Any]) -> None:
        named, state = self._parameters(), as_tensors(dict(state))
        self._state.load(named, state)
        with torch.no_grad():
            for name, values in state["outside"].items():
                named[name].copy_(values)


def _fills_its_memory(parameter: torch.Tensor) -> bool:
    """Fused kernels ignore strides, and would update the wrong elements of a slice."""
    if is_lazy(parameter) or parameter.layout is not torch.strided:
        return True
    by_stride = sorted(range(parameter.ndim), key=parameter.stride, reverse=True)
    return parameter.detach().permute(by_stride).is_contiguous()


def _values(sparse: torch.Tensor) -> torch.Tensor:
    """Return a sparse gradient's values, merged in place so that each entry appears once."""
    if not sparse.is_coalesced():
        sparse.copy_(sparse.coalesce())
    return sparse._values()


def _numbers(scalars: Sequence[torch.Tensor]) -> list[float]:
    """A device is read once. On the host, reading each is cheaper than joining them."""
    if not scalars or scalars[-1].is_cpu:
        return [scalar.item() for scalar in scalars]
    return _stack(scalars).tolist()


def _stack(scalars: Sequence[torch.Tensor]) -> torch.Tensor:
    try:
        return torch.stack(list(scalars))
    except RuntimeError:  # The model is split over several devices.
        return torch.stack([scalar.to(scalars[0].device) for scalar in scalars])
