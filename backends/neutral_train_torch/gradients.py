"""The half of the Optimizer role that handles gradients. A subclass adds the update."""

import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack

import numpy as np
import torch
from torch._C._nn import flatten_dense_tensors
from torch.nn.parameter import is_lazy

from neutral_train.backend.contracts import Optimizer, Reading
from neutral_train.errors import UsageError
from neutral_train_torch.transfers import LateRead

_FEW_ELEMENTS = 2**17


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
        parameters = self._parameters().values()
        return [_values(g) if g.is_sparse else g for p in parameters if (g := p.grad) is not None]

    def backward(self, loss: torch.Tensor, factor: float) -> None:
        if not loss.requires_grad:
            raise UsageError(
                "The loss does not depend on any trainable parameter. Look for detach(), item(), "
                "no_grad() or a model that is frozen throughout."
            )
        if factor:
            loss.backward(None if factor == 1 else torch.full_like(loss, factor))
            return
        with ExitStack() as hooks:  # The other ranks need the pass all the same.
            for parameter in self._reached_by(loss):
                if parameter.requires_grad and not is_lazy(parameter):
                    hooks.enter_context(parameter.register_hook(torch.zeros_like))
            loss.backward(torch.zeros_like(loss))

    def _reached_by(self, loss: torch.Tensor) -> set[torch.Tensor]:
        """Return at least the parameters that its backward pass will reach."""
        return {*self._of_the_model(), *self.parameters()}

    def hold_gradients(self, scalars: Sequence[torch.Tensor]) -> list[float]:
        return read_numbers(scalars)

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
        if not clipping and _are_few_and_finite([*gradients, *watched.values()]):
            return Reading(read_numbers(scalars), 0.0, [], [])
        norms = self._norms(gradients, watched, clipping)
        names = (name for name, p in self._parameters().items() if p.grad is not None)
        numbers = read_numbers([*scalars, *norms])
        return _reading(numbers, len(norms), len(gradients), names, watched)

    def _norms(
        self, gradients: list[torch.Tensor], watched: Mapping[str, torch.Tensor], clipping: bool
    ) -> list[torch.Tensor]:
        """Return each array's, and for clipping that of all gradients together."""
        arrays = [*gradients, *watched.values()]
        norms = list(torch._foreach_norm(arrays)) if arrays else []
        if clipping and gradients:
            # On the device and in this order, to give the bits of `clip_grad_norm_`.
            norms.append(torch.linalg.vector_norm(_stack(norms[: len(gradients)])))
            self._norm_type = norms[-1].dtype
        return norms

    @torch.no_grad()
    def _check_on_device(
        self,
        scalars: Sequence[torch.Tensor],
        checked: Sequence[torch.Tensor],
        watched: Mapping[str, torch.Tensor],
        max_norm: float,
    ) -> tuple[torch.Tensor, Callable[[], Reading]]:
        """Clip by norm. Return whether anything is not finite, and the wait for the reading."""
        gradients = self._gradients()
        norms = self._norms(gradients, watched, max_norm > 0)
        if max_norm:
            torch._foreach_mul_(gradients, (max_norm / (norms[-1] + 1e-6)).clamp_(max=1))
        sizes = torch.stack(norms)
        losses, judged = ([each.reshape(-1) for each in group] for group in (scalars, checked))
        late = LateRead(torch.cat([*losses, sizes]))
        names = [name for name, p in self._parameters().items() if p.grad is not None]
        counts = len(norms), len(gradients)
        is_bad = ~torch.cat([*judged, sizes]).isfinite().all()
        return is_bad, lambda: _reading(late.wait(), *counts, names, watched)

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


def _are_few_and_finite(arrays: list[torch.Tensor]) -> bool:
    """For a small model on the host, one sum costs a third of a norm for each array."""
    if not arrays or not arrays[0].is_cpu or sum(map(torch.numel, arrays)) > _FEW_ELEMENTS:
        return False
    try:
        flat = flatten_dense_tensors(arrays)
        return math.isfinite(flat.dot(flat).item())
    except (RuntimeError, TypeError):  # Several devices, or a complex type.
        return False


def _reading(
    numbers: list[float],
    num_norms: int,
    num_gradients: int,
    names: Iterable[str],
    watched: Collection[str],
) -> Reading:
    values, sizes = numbers[: len(numbers) - num_norms], numbers[len(numbers) - num_norms :]
    has_total = num_norms > num_gradients + len(watched)
    norm = sizes.pop() if has_total else math.hypot(*sizes[:num_gradients])
    return Reading.from_norms(values, norm, sizes, names, watched)


def _values(sparse: torch.Tensor) -> torch.Tensor:
    """Return a sparse gradient's values, merged in place so that each entry appears once."""
    if not sparse.is_coalesced():
        sparse.copy_(sparse.coalesce())
    return sparse._values()


def read_numbers(scalars: Sequence[torch.Tensor]) -> list[float]:
    """A device is read once. On the host, reading each is cheaper than joining them."""
    if scalars and scalars[0].ndim:  # The ranks' rows.
        return _joined(scalars).tolist()
    if not scalars or scalars[-1].is_cpu:
        return [scalar.item() for scalar in scalars]
    return _stack(scalars).tolist()


def _joined(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Only the first may have axes."""
    first, rest = tensors[0].detach().view(-1), tensors[1:]
    return torch.cat([first, _stack(rest).detach().to(first.device)]) if rest else first


def _stack(scalars: Sequence[torch.Tensor]) -> torch.Tensor:
    try:
        return torch.stack(list(scalars))
    except RuntimeError:  # The model is split over several devices.
        return torch.stack([scalar.to(scalars[0].device) for scalar in scalars])
