"""The scope of a forward pass."""

from contextlib import AbstractContextManager, nullcontext

import torch

from neutral_train.backend.contracts import Precision
from neutral_train_torch.model import TorchModel

_NO_SCOPE = nullcontext()


class TorchPrecision(Precision):
    def __init__(self, model: TorchModel, low_type: str | None) -> None:
        self._model = model
        self.low_type = best_type(model.device) if low_type == "auto" else low_type

    def low_precision_scope(self) -> AbstractContextManager[object]:
        return torch.autocast(self._model.device.type, getattr(torch, str(self.low_type)))

    def training_scope(self) -> AbstractContextManager[object]:
        if not self._model.native.training:  # A hook called eval() and did not switch back.
            self._model.back_to_training_mode()
        return _NO_SCOPE if torch.is_grad_enabled() else torch.enable_grad()


def best_type(device: torch.device) -> str:
    """bfloat16 needs no loss scaling, but GPUs before Ampere only emulate it."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 8:
        return "float16"
    return "float16" if device.type == "mps" else "bfloat16"
