"""Normalisation layers' running statistics: freezing them, and undoing a step's change."""

from collections.abc import Iterable
from functools import partial
from types import SimpleNamespace

import torch
from torch import nn
from torch._C._nn import flatten_dense_tensors as _flatten
from torch._C._nn import unflatten_dense_tensors as _unflatten
from torch.nn.parameter import is_lazy

from neutral_train.backend.contracts import Statistics
from neutral_train.backend.helpers import in_buckets

_LARGEST_OTHER_BUFFER = 65_536  # Elements.


def is_norm(layer: nn.Module) -> bool:
    """By name, to cover other libraries' layers such as FrozenBatchNorm2d or LlamaRMSNorm."""
    return any(
        "Norm" in kind.__name__ and "Parametriz" not in kind.__name__
        for kind in type(layer).__mro__
    )


def _statistic_names(layer: nn.Module) -> list[str]:
    return [
        name
        for name, buffer in layer._buffers.items()
        if buffer is not None and name.startswith(("running_", "moving_", "num_batches_tracked"))
    ]


def layers_with_statistics(module: nn.Module) -> dict[str, nn.Module]:
    return {path: layer for path, layer in module.named_modules() if _statistic_names(layer)}


def has_frozen_statistics(layer: nn.Module) -> bool:
    return getattr(vars(layer).get("train"), "func", None) is getattr


def set_statistics_frozen(layer: nn.Module, frozen: bool) -> None:
    """`eval()` alone would be undone by the next `train()`, so that is made to do nothing.

    Only built-ins are used, so the model still scripts, and pickles without this library.
    """
    if frozen:
        layer.training = False
        vars(layer)["train"] = partial(getattr, SimpleNamespace(layer=layer), "layer")
    elif has_frozen_statistics(layer):
        del vars(layer)["train"]


def _restorable_names(layer: nn.Module) -> list[str]:
    """Observers and codebooks learn from a batch too. A large buffer is more likely a constant."""
    statistics = _statistic_names(layer)
    return statistics + [
        name
        for name, buffer in layer._buffers.items()
        if name not in (*statistics, *layer._non_persistent_buffers_set)
        and buffer is not None
        and not is_lazy(buffer)
        and buffer.layout is torch.strided
        and buffer.numel() <= _LARGEST_OTHER_BUFFER
    ]


class TorchStatistics(Statistics):
    def __init__(self, module: nn.Module) -> None:
        # Looked up at each use, because a layer may replace its buffer rather than change it.
        self._places = {
            f"{path}.{name}".lstrip("."): (layer, name)
            for path, layer in module.named_modules()
            for name in _restorable_names(layer)
        }
        self._watched = [
            key
            for key, (layer, name) in self._places.items()
            if name in _statistic_names(layer) and getattr(layer, name).is_floating_point()
        ]
        self._saved: dict[str, torch.Tensor] = {}

    def _current(self, keys: Iterable[str]) -> dict[str, torch.Tensor]:
        buffers = {key: self._places[key][0]._buffers[self._places[key][1]] for key in keys}
        return {key: b for key, b in buffers.items() if b is not None and not is_lazy(b)}

    def remember(self) -> None:
        if not self._places:
            return
        current = self._current(self._places)
        if [b.shape for b in current.values()] != [b.shape for b in self._saved.values()]:
            self._saved = {key: buffer.detach().clone() for key, buffer in current.items()}
        elif current:
            with torch.no_grad():
                torch._foreach_copy_(list(self._saved.values()), list(current.values()))

    def restore(self) -> None:
        with torch.no_grad():
            for key, buffer in self._current(self._places).items():
                if key not in self._saved:
                    buffer.fill_(1 if key.endswith("var") else 0)
                elif buffer.shape == self._saved[key].shape:
                    buffer.copy_(self._saved[key])
                else:
                    setattr(*self._places[key], self._saved[key].clone())

    @torch.no_grad()
    def restore_if(self, is_bad: torch.Tensor) -> None:
        """Without a wait for the device, unless a buffer has been made or resized in this step."""
        current = self._current(self._places)
        if [b.shape for b in current.values()] != [b.shape for b in self._saved.values()]:
            if is_bad:
                self.restore()
            return
        for keys in in_buckets((key, b.dtype, b.numel()) for key, b in current.items()):
            buffers = [current[key] for key in keys]
            flat = torch.where(is_bad, _flatten([self._saved[k] for k in keys]), _flatten(buffers))
            torch._foreach_copy_(buffers, _unflatten(flat, buffers))

    def watched(self) -> dict[str, torch.Tensor]:
        return self._current(self._watched) if self._watched else {}
