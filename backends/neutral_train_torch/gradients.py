"""The half of the Optimizer role that handles gradients. A subclass adds the update."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from neutral_train.backend.contracts import Optimizer, Reading
from neutral_train.errors import UsageError


class TorchGradients(Optimizer):
    _norm_type = torch.float32

    @abstractmethod
    def _parameters(self) -> dict[str, torch.Tensor]:
        """Return those that it updates, by name."""

    @abstractmethod
    def _of_the_model(self) -> Iterable[torch.Tensor]:
        """Return all of the model's, whichever optimizer has them."""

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
            for parameter in {*self._of_the_model(), *self.parameters()}:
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
        named = self._parameters()
        for name, gradient in gradients.items():
            parameter = named[name]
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
        names = (name for name, p in self._parameters().items() if p.grad is not None)
        return Reading.from_norms(values, norm, sizes, names, watched)

    def clip_by_norm(self, max_norm: float, norm: float) -> None:
        # In the precision and the order of `clip_grad_norm_`, to give its bits.
        real = np.float64 if self._norm_type == torch.float64 else np.float32
        factor = real(1) / (real(norm) + real(1e-6)) * real(max_norm)
        self.settle_gradients(min(float(factor), 1.0))

    def clip_by_value(self, limit: float) -> None:
        for gradient in self._gradients():
            gradient.clamp_(-limit, limit)

    def zero_gradients(self) -> None:
        for parameter in self._parameters().values():
            parameter.grad = None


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
