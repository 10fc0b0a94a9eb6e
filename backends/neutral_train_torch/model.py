"""An `nn.Module` in the Model role."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from inspect import Signature
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from neutral_train.backend.contracts import Model, Parameter, Shape
from neutral_train_torch.arrays import as_tensors
from neutral_train_torch.labels import Labels
from neutral_train_torch.statistics import (
    TorchStatistics,
    has_frozen_statistics,
    is_norm,
    layers_with_statistics,
    set_statistics_frozen,
)
from neutral_train_torch.wrappers import (
    as_one_forward_pass,
    outside_in,
    passing_through,
    signature_of,
)


def _is_lazy(value: object) -> bool:
    return isinstance(value, torch.Tensor) and is_lazy(value)


def _modules_left_in_eval(
    module: nn.Module, is_trained: Callable[[torch.Tensor], bool]
) -> Iterator[nn.Module]:
    """Yield what the user has switched off inside a model that is in training mode.

    A part of several layers with weights to train does not count: `from_pretrained` gives those.
    """
    for child in module.children() if module.training else ():
        if child.training:
            yield from _modules_left_in_eval(child, is_trained)
        elif not (child._modules and any(map(is_trained, child.parameters()))):
            yield child


class TorchModel(Model):
    native: nn.Module

    def __init__(self, native: nn.Module) -> None:
        self.native = native
        self._call: Callable[..., Any] = native
        self.optimizers: list[torch.optim.Optimizer] = []
        self._left_in_eval: list[nn.Module] = []

    @property
    def unwrapped(self) -> nn.Module:
        return outside_in(self.native)[-1]

    @property
    def device(self) -> torch.device:
        tensors = itertools.chain(self.native.parameters(), self.native.buffers())
        return next((tensor.device for tensor in tensors), torch.device("cpu"))

    @property
    def _dtype(self) -> torch.dtype | None:
        return next((p.dtype for p in self.native.parameters() if p.is_floating_point()), None)

    @property
    def float_type(self) -> str:
        name = str(self._dtype).removeprefix("torch.")
        return name if name in ("float16", "float64") else "float32"

    def narrow(self, array: torch.Tensor) -> torch.Tensor:
        return array.bfloat16() if self._dtype is torch.bfloat16 else array

    def move_to(self, device: torch.device) -> None:
        self.native.to(device)

    def cast(self, float_type: str) -> None:
        self.native.to(getattr(torch, float_type))

    def start_training(self) -> None:
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        held = {parameter for group in groups for parameter in group["params"]}
        self._left_in_eval = list(
            _modules_left_in_eval(self.native, lambda p: p.requires_grad and p in held)
        )
        self.back_to_training_mode()

    def back_to_training_mode(self) -> None:
        self.native.train()
        for part in self._left_in_eval:
            part.eval()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = [(module, module.training) for module in self.native.modules()]
        self.native.eval()
        try:
            yield
        finally:
            self.native.train(modes[0][1])  # Some layers do work of their own in `train`.
            for module, training in modes:
                module.training = training and not has_frozen_statistics(module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if (
            isinstance(self.native, nn.parallel.DistributedDataParallel)
            and not torch.is_grad_enabled()
        ):
            return self.native.module(*args, **kwargs)  # The wrapper would wait for every rank.
        return self._call(*args, **kwargs)

    def signature(self) -> Signature | None:
        return signature_of(self.native)

    def call_step(self, step_fn: Callable[[Any, Any], Any], batch: Any) -> Any:
        for ddp in outside_in(self.native):
            if isinstance(ddp, nn.parallel.DistributedDataParallel):
                if torch.is_grad_enabled():
                    return as_one_forward_pass(ddp, lambda: step_fn(self._call, batch), batch)
                with passing_through([ddp]):  # It would wait for every rank.
                    return step_fn(self._call, batch)
        return step_fn(self._call, batch)

    def without_wrappers(self) -> AbstractContextManager[object]:
        return passing_through(outside_in(self.native)[:-1])

    @cached_property
    def _labels(self) -> Labels:
        return Labels(self.native)

    def aligned_labels(self, batch: Mapping[str, Any]) -> torch.Tensor:
        return self._labels.aligned(batch)

    def count_labels(self, batch: Mapping[str, Any]) -> int | None:
        return self._labels.count(batch)

    def compile(self) -> None:
        self._call = torch.compile(self.native)

    def parameters(self) -> dict[str, Parameter]:
        module = self.unwrapped
        of_norms = {
            parameter
            for layer in module.modules()
            if is_norm(layer)
            for parameter in layer.parameters(recurse=False)
        }
        named = module.named_parameters()
        return {name: Parameter(p, p.requires_grad, p in of_norms) for name, p in named}

    def set_frozen(self, frozen: bool) -> None:
        for parameter in self.native.parameters():
            if parameter.is_floating_point() or parameter.is_complex():
                parameter.requires_grad = not frozen
            if frozen:
                parameter.grad = None  # Or the optimizer would go on applying it.
        for layer in layers_with_statistics(self.native).values():
            if frozen or has_frozen_statistics(layer):
                layer.training = self.native.training or layer is self.native
                set_statistics_frozen(layer, frozen)

    def training_flags(self) -> dict[str, bool]:
        module = self.unwrapped
        norms = layers_with_statistics(module).items()
        # A whole model in evaluation mode goes back at the next step.
        layers = module.named_modules() if self.native.training else ()
        return {
            **{f"frozen {name}": not p.requires_grad for name, p in module.named_parameters()},
            **{f"frozen statistics {path}": has_frozen_statistics(norm) for path, norm in norms},
            **{f"evaluating {path}": not layer.training for path, layer in layers},
        }

    def set_training_flags(self, flags: Mapping[str, bool]) -> None:
        for name, parameter in self.unwrapped.named_parameters():
            if (frozen := flags.get(f"frozen {name}")) is not None:
                parameter.requires_grad = not frozen
        for path, layer in self.unwrapped.named_modules():
            if (frozen := flags.get(f"frozen statistics {path}")) is not None:
                set_statistics_frozen(layer, frozen)
            layer.training = not flags.get(f"evaluating {path}", not layer.training)

    def statistics(self) -> TorchStatistics:
        return TorchStatistics(self.unwrapped)

    def _entries(self) -> dict[str, Any]:
        return self.unwrapped.state_dict(keep_vars=True)

    def state(self) -> dict[str, Any]:
        return {name: value for name, value in self._entries().items() if not _is_lazy(value)}

    def state_shapes(self) -> dict[str, Shape | None]:
        def shape(name: str, value: object) -> Shape | None:
            free = _is_lazy(value) or name.endswith("_extra_state")
            return tuple(value.shape) if isinstance(value, torch.Tensor) and not free else None

        return {name: shape(name, value) for name, value in self._entries().items()}

    def deferred_names(self) -> set[str]:
        return {name for name, value in self._entries().items() if _is_lazy(value)}

    def load_state(self, state: Mapping[str, Any]) -> None:
        # Starting from the module's own dict keeps the layer versions that ride on it.
        entries = self.unwrapped.state_dict()
        for name in list(entries):
            if name in state:
                entries[name] = as_tensors(state[name], copy=name.endswith("_extra_state"))
            elif not _is_lazy(entries[name]):
                del entries[name]
        self.unwrapped.load_state_dict(entries, strict=False)
