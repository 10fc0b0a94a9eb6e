"""The factory of the bridge's roles, for one block."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from neutral_train.backend.contracts import (
    Array,
    Communicator,
    GradSync,
    Model,
    Optimizer,
    Reduction,
)
from neutral_train_convert.bridge.arrays import BridgeArrays
from neutral_train_convert.bridge.loss import GluonLoss
from neutral_train_convert.bridge.model import BridgeModel, BridgePrecision
from neutral_train_convert.bridge.optimizer import BridgeOptimizer
from neutral_train_convert.bridge.weights import Weights
from neutral_train_mxnet.backend import MXNetBackend
from neutral_train_mxnet.blocks import Block, distinct_parameters
from neutral_train_mxnet.model import MXNetModel
from neutral_train_mxnet.statistics import is_statistic
from neutral_train_torch.backend import TorchBackend
from neutral_train_torch.grad_sync import TorchGradSync
from neutral_train_torch.model import TorchModel

_TORCH = TorchBackend()


class BridgeBackend(MXNetBackend):
    """Loaders, schedulers and the record of the experiment are MXNet's."""

    arrays: Any
    profiled = staticmethod(_TORCH.profiled)

    def __init__(self, block: Block) -> None:
        self._weights = Weights(torch.device("cpu"))
        self.arrays = BridgeArrays(self._weights)
        self._model = BridgeModel(block, self._weights, self.arrays)

    def is_model(self, value: object) -> bool:
        return value is self._model.native

    def model(self, native: Any) -> BridgeModel:
        return self._model

    def optimizer(self, optimizer: Any, model: Model) -> Any:
        own: Any = super().optimizer(optimizer, MXNetModel(model.native))
        bridged = BridgeOptimizer(own, self._weights)
        self._model.run_scopes.append(bridged.run_scope)
        return bridged

    def precision(self, model: Model, low_type: str | None) -> Any:
        return BridgePrecision(model, low_type)

    def named_loss(self, name: str) -> Callable[..., Array]:
        return _TORCH.named_loss(name)

    def users_loss(self, loss: Callable[..., Any]) -> Callable[..., Any]:
        if isinstance(loss, nn.Module):
            return loss.to(self._weights.device)
        return GluonLoss(loss, self._weights, self.arrays)

    def reduction(self, loss: Callable[..., Any]) -> Reduction:
        return _TORCH.reduction(loss)

    def grad_sync(self, model: Model, optimizers: Any, ranks: Communicator) -> GradSync:
        return _GradSync(self._model, optimizers, ranks)


class _GradSync(TorchGradSync):
    """PyTorch's, over a module that only holds the tensors."""

    def __init__(
        self, model: BridgeModel, optimizers: Sequence[Optimizer], ranks: Communicator
    ) -> None:
        self._weights, self._named = model.weights, distinct_parameters(model.native)
        super().__init__(TorchModel(nn.Module()), optimizers, ranks)

    def _trainable(self) -> list[torch.Tensor]:
        self._weights.take_back()
        held = (p for optimizer in self._optimizers for p in optimizer.parameters())
        return [tensor for tensor in dict.fromkeys(held) if tensor.requires_grad]

    def _buffers(self) -> list[torch.Tensor]:
        return [x for name, x in self._weights.tensors(self._named).items() if is_statistic(name)]

    def average(self, weight: float = 1.0, without: Sequence[Optimizer] = ()) -> None:
        super().average(weight, without)
        self._weights.note_change()

    def average_with_losses(self, weight: float, losses: Sequence[Any]) -> torch.Tensor:
        rows = super().average_with_losses(weight, losses)
        self._weights.note_change()
        return rows

    def share_statistics(self) -> None:
        super().share_statistics()
        self._weights.note_change()

    def before_each_step(self, callback: Callable[[], None]) -> Any:
        return nullcontext()  # Only the Trainer's own step updates in PyTorch.
