"""Normalisation layers' running statistics: freezing them, and undoing a step's change."""

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from neutral_train.backend.contracts import Statistics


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


def _stay_in_evaluation_mode(layer: nn.Module, inputs: object) -> None:
    layer.training = False


def set_statistics_frozen(module: nn.Module, frozen: bool) -> None:
    """`eval()` alone would be undone by the next `train()`. A hook also survives copying."""
    for layer in module.modules():
        if not _statistic_names(layer):
            continue
        hooks = layer._forward_pre_hooks
        ours = [key for key, hook in hooks.items() if hook is _stay_in_evaluation_mode]
        for key in ours:
            del hooks[key]
        if frozen:
            layer.register_forward_pre_hook(_stay_in_evaluation_mode)
            layer.training = False
        elif ours:
            layer.training = module.training or layer is module


class TorchStatistics(Statistics):
    def __init__(self, module: nn.Module) -> None:
        # Looked up at each use, because a layer may replace its buffer rather than change it.
        self._places = {
            f"{path}.{name}".lstrip("."): (layer, name)
            for path, layer in module.named_modules()
            for name in _statistic_names(layer)
        }
        self._saved: dict[str, torch.Tensor] = {}

    def _current(self) -> dict[str, torch.Tensor]:
        buffers = {key: layer._buffers[name] for key, (layer, name) in self._places.items()}
        return {key: b for key, b in buffers.items() if b is not None and not is_lazy(b)}

    def remember(self) -> None:
        if not self._places:
            return
        current = self._current()
        if len(current) != len(self._saved):
            self._saved = {key: buffer.detach().clone() for key, buffer in current.items()}
        elif current:
            with torch.no_grad():
                torch._foreach_copy_(list(self._saved.values()), list(current.values()))

    def restore(self) -> None:
        with torch.no_grad():
            for key, buffer in self._current().items():
                if key in self._saved:
                    buffer.copy_(self._saved[key])
                else:
                    buffer.fill_(1 if key.endswith("var") else 0)

    def watched(self) -> dict[str, torch.Tensor]:
        if not self._places:
            return {}
        return {key: b for key, b in self._current().items() if b.is_floating_point()}
