"""The scope of a forward pass."""

from contextlib import AbstractContextManager, nullcontext

import torch

from neutral_train.backend.contracts import Model, Precision

_NO_SCOPE = nullcontext()


class TorchPrecision(Precision):
    def __init__(self, model: Model) -> None:
        self._model = model

    def training_scope(self) -> AbstractContextManager[object]:
        if not self._model.native.training:  # A hook called eval() and did not switch back.
            self._model.native.train()
        return _NO_SCOPE if torch.is_grad_enabled() else torch.enable_grad()
