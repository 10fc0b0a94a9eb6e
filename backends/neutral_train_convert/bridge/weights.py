"""Each Gluon parameter with its tensor. Values are copied only when the other side looks.

Gluon reaches a parameter's arrays through two lists, `_data` and `_grad`. Ours take their place,
and bring the array up to date when it is taken out. That array is then lent: it may be written to,
so PyTorch takes it back before it next computes.
"""

import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import mxnet as mx
import torch
from torch import nn

from neutral_train_convert.bridge.views import find_views, has_views
from neutral_train_mxnet.arrays import from_numpy, overwrite
from neutral_train_mxnet.blocks import Parameter
from neutral_train_mxnet.numpy_mode import classic
from neutral_train_mxnet.statistics import is_statistic


class _Watched(list[Any]):
    """Calls `on_look` before it gives its array out. It keeps no tensor alive."""

    def __init__(self, array: Any, on_look: Callable[[], None]) -> None:
        super().__init__([array])
        self._on_look = weakref.WeakMethod(on_look)

    def __getitem__(self, index: Any) -> Any:
        if on_look := self._on_look():
            on_look()
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[Any]:
        return iter([self[0]])

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, ([self[0]],)  # A copy of the block is a plain one.

    @property
    def array(self) -> Any:
        return super().__getitem__(0)

    @property
    def is_held(self) -> bool:
        """Whether someone has kept the array or a view, and could use it without coming here."""
        return sys.getrefcount(self.array) > 2 or has_views(self.array)


class _Clock:
    """Counts PyTorch's writes. Fused kernels do not all raise a tensor's own version."""

    def __init__(self) -> None:
        self.count = 0


class _Loan:
    """One array of MXNet's that stands for a tensor."""

    def __init__(self, clock: _Clock) -> None:
        self._clock = clock
        self.arrays: Any = None
        self.is_out = False
        self._copied_at: tuple[int, ...] = ()

    def _now(self, tensor: torch.Tensor | None) -> tuple[int, ...]:
        return () if tensor is None else (self._clock.count, id(tensor), tensor._version)

    def call_equal(self, tensor: torch.Tensor | None) -> None:
        self._copied_at = self._now(tensor)

    def lend(self, tensor: torch.Tensor | None) -> None:
        self.is_out = True
        if tensor is not None and self._copied_at != self._now(tensor):
            self.call_equal(tensor)
            with mx.autograd.pause():
                values = from_numpy(tensor.numpy(force=True), mx.cpu())
                overwrite(classic(self.arrays.array), classic(values))

    def take_back(self, tensor: torch.Tensor | None) -> None:
        """If PyTorch has written meanwhile, that is the later word."""
        if tensor is not None and self._copied_at == self._now(tensor):
            # Not an edit that autograd would see: it may still need this weight.
            tensor.data.copy_(torch.from_numpy(self.arrays.array.asnumpy()))
        self.is_out = False
        if self.arrays.is_held:
            self.lend(tensor)


class Link:
    """A parameter that has a value, and its tensor."""

    def __init__(self, parameter: Parameter, tensor: torch.Tensor, clock: _Clock) -> None:
        self.parameter, self.tensor = parameter, tensor
        self.data, self._gradient = _Loan(clock), _Loan(clock)
        self.last_gradient: torch.Tensor | None = None  # Gluon's outlasts the update.
        self._is_recorded = self.has_an_optimizer = False

    @property
    def gradient(self) -> torch.Tensor | None:
        return self.last_gradient if self.tensor.grad is None else self.tensor.grad

    @property
    def was_recorded(self) -> bool:
        """Whether MXNet may have computed with it in this step, so its backward pass reaches it."""
        return self._is_recorded or self.data.is_out

    def begin_step(self) -> None:
        self.last_gradient, self._is_recorded = None, False
        if not self.has_an_optimizer:  # Gluon would overwrite it.
            self.tensor.grad = None

    def lend(self) -> None:
        if self.parameter._data is self.data.arrays:
            self.data.lend(self.tensor)
            if self.tensor.grad is not None:
                self.data.arrays.array._fresh_grad = True
            if mx.autograd.is_recording():  # MXNet's own backward pass may follow.
                self._lend_gradient()
                self._is_recorded = True

    def _lend_gradient(self) -> None:
        if self.parameter._grad and self.parameter._grad is self._gradient.arrays:
            self._gradient.lend(self.gradient)

    def lend_again(self) -> None:
        if self.data.is_out:
            self.lend()
        if self._gradient.is_out:
            self._lend_gradient()

    def take_back(self) -> None:
        parameter, data, gradient = self.parameter, self.data, self._gradient
        if parameter._data is not data.arrays:  # Gluon has made new arrays, as it does to freeze.
            parameter._data = data.arrays = _Watched(parameter._data[0], self.lend)
            data.call_equal(self.tensor)
            data.is_out = True
        if data.is_out:
            data.take_back(self.tensor)
        if parameter._grad is not gradient.arrays:
            own = parameter._grad and _Watched(parameter._grad[0], self._lend_gradient)
            parameter._grad = gradient.arrays = own
            gradient.is_out, self.tensor.requires_grad = bool(own and own.is_held), bool(own)
            self.tensor.grad = self.tensor.grad if own else None
        if gradient.is_out:
            gradient.take_back(self.tensor.grad)

    def fits(self) -> bool:
        """False once the parameter has been cast, or is waiting for a new value."""
        arrays = self.parameter._data
        if arrays is self.data.arrays or arrays is None:
            return arrays is not None
        return bool(f"torch.{arrays[0].dtype.__name__}" == str(self.tensor.dtype))

    def before_mxnets_backward(self) -> None:
        """That pass also writes the running statistics."""
        if is_statistic(self.parameter.name):
            self.lend()
        elif self.tensor.requires_grad:
            self._gradient.call_equal(None)  # PyTorch gets this gradient from autograd.
            self.data.arrays.array._fresh_grad = False
            if self.parameter.grad_req == "add":
                self._gradient.arrays.array[:] = 0

    def mxnets_gradient(self) -> Any:
        is_reached = self.tensor.requires_grad and self.data.arrays.array._fresh_grad
        return self._gradient.arrays.array if is_reached else None


class Weights:
    """All links of a run: the model's, and those of parameters that only a loss has."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.links: dict[Parameter, Link] = {}
        self.version = 0  # Rises when a parameter gets another tensor.
        self._without_value: set[Parameter] = set()
        self._clock, self._is_in_run = _Clock(), False

    def add(self, parameters: Mapping[str, Parameter]) -> None:
        self._without_value.update(set(parameters.values()) - self.links.keys())

    def take_back(self) -> None:
        """Call this before PyTorch reads. It follows every change that Gluon has made."""
        for parameter in [p for p, link in self.links.items() if not link.fits()]:
            del self.links[parameter]
            self._without_value.add(parameter)
        if new := [p for p in self._without_value if p._data is not None]:
            for parameter in new:
                self._link(parameter)
            find_views(array for p in new for array in (*p._data, *(p._grad or ())))
        for link in self.links.values():
            link.take_back()

    def _link(self, parameter: Parameter) -> None:
        if parameter.list_ctx() != [mx.cpu()]:  # The check runs the block on the CPU.
            parameter.reset_ctx(mx.cpu())
        tensor = torch.from_numpy(parameter._data[0].asnumpy()).to(self.device)
        if parameter._differentiable and tensor.is_floating_point():
            tensor = nn.Parameter(tensor, requires_grad=False)
        self.links[parameter] = Link(parameter, tensor, self._clock)
        self._without_value.remove(parameter)
        self.version += 1

    def tensors(self, parameters: Mapping[str, Parameter]) -> dict[str, torch.Tensor]:
        links = self.links
        return {name: links[p].tensor for name, p in parameters.items() if p in links}

    def note_change(self) -> None:
        """Call this after PyTorch has written, and `take_back` before.

        Outside a run, the block is always up to date.
        """
        self._clock.count += 1
        for link in self.links.values():
            link.lend_again() if self._is_in_run else link.lend()

    def begin_step(self) -> None:
        for link in self.links.values():
            link.begin_step()

    @contextmanager
    def in_run(self) -> Iterator[None]:
        self._is_in_run = True
        try:
            yield
        finally:
            self._is_in_run = False
            self.begin_step()
            for link in self.links.values():
                link.lend()
