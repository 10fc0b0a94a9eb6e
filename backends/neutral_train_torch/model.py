"""An `nn.Module` in the Model role."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from neutral_train.backend.contracts import Model, Parameter, Shape
from neutral_train.utils.nested import map_leaves
from neutral_train_torch.modes import (
    hold_in_evaluation_mode,
    is_held,
    parts_left_in_evaluation_mode,
)
from neutral_train_torch.reductions import LabelCounter
from neutral_train_torch.statistics import TorchStatistics, is_norm, layers_with_statistics

_PARALLEL_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def as_tensors(tree: Any) -> Any:
    """Copy the NumPy arrays in `tree` into tensors."""
    return map_leaves(
        lambda leaf: torch.tensor(leaf) if isinstance(leaf, np.ndarray) else leaf, tree
    )


def _is_deferred(value: object) -> bool:
    return isinstance(value, torch.Tensor) and is_lazy(value)


class TorchModel(Model):
    native: nn.Module

    def __init__(self, native: nn.Module) -> None:
        self.native = native
        self._call: Callable[..., Any] = native
        self.optimizer: torch.optim.Optimizer | None = None
        self._left_in_evaluation_mode: list[nn.Module] = []

    @property
    def unwrapped(self) -> nn.Module:
        module = self.native
        while isinstance(module, _PARALLEL_WRAPPERS) or "_orig_mod" in module._modules:
            module = next(module.children())
        return module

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
        groups = self.optimizer.param_groups if self.optimizer else ()
        held = {parameter for group in groups for parameter in group["params"]}
        self._left_in_evaluation_mode = list(
            parts_left_in_evaluation_mode(self.native, lambda p: p.requires_grad and p in held)
        )
        self.back_to_training_mode()

    def back_to_training_mode(self) -> None:
        self.native.train()
        for part in self._left_in_evaluation_mode:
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
                module.training = training and not is_held(module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if (
            isinstance(self.native, nn.parallel.DistributedDataParallel)
            and not torch.is_grad_enabled()
        ):
            return self.native.module(*args, **kwargs)  # The wrapper would wait for every rank.
        return self._call(*args, **kwargs)

    @cached_property
    def _label_counter(self) -> LabelCounter:
        return LabelCounter(self.native)

    def count_labels(self, batch: Mapping[str, Any]) -> int | None:
        return self._label_counter(batch)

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
            if frozen or is_held(layer):
                layer.training = self.native.training or layer is self.native
                hold_in_evaluation_mode(layer, frozen)

    def switches(self) -> dict[str, bool]:
        module = self.unwrapped
        with_statistics = layers_with_statistics(module).items()
        return {
            **{f"frozen {name}": not p.requires_grad for name, p in module.named_parameters()},
            **{f"frozen statistics {path}": is_held(layer) for path, layer in with_statistics},
            # A whole model in evaluation mode goes back at the next step.
            **{f"evaluating {path}": not layer.training for path, layer in self._modes_that_last()},
        }

    def _modes_that_last(self) -> Iterable[tuple[str, nn.Module]]:
        return self.unwrapped.named_modules() if self.native.training else ()

    def set_switches(self, switches: Mapping[str, bool]) -> None:
        for name, parameter in self.unwrapped.named_parameters():
            if (frozen := switches.get(f"frozen {name}")) is not None:
                parameter.requires_grad = not frozen
        for path, layer in self.unwrapped.named_modules():
            if (frozen := switches.get(f"frozen statistics {path}")) is not None:
                hold_in_evaluation_mode(layer, frozen)
            layer.training = not switches.get(f"evaluating {path}", not layer.training)

    def statistics(self) -> TorchStatistics:
        return TorchStatistics(self.unwrapped)

    def _entries(self) -> dict[str, Any]:
        return self.unwrapped.state_dict(keep_vars=True)

    def state(self) -> dict[str, Any]:
        return {name: value for name, value in self._entries().items() if not _is_deferred(value)}

    def state_shapes(self) -> dict[str, Shape | None]:
        def shape(name: str, value: object) -> Shape | None:
            free = _is_deferred(value) or name.endswith("_extra_state")
            return tuple(value.shape) if isinstance(value, torch.Tensor) and not free else None

        return {name: shape(name, value) for name, value in self._entries().items()}

    def deferred_names(self) -> set[str]:
        return {name for name, value in self._entries().items() if _is_deferred(value)}

    def load_state(self, state: Mapping[str, Any]) -> None:
        # Starting from the module's own dict keeps the layer versions that ride on it.
        entries = self.unwrapped.state_dict()
        for name in list(entries):
            if name in state:
                entries[name] = as_tensors(state[name])
            elif not _is_deferred(entries[name]):
                del entries[name]
        self.unwrapped.load_state_dict(entries, strict=False)
