"""The factory of PyTorch's roles."""

from collections.abc import Callable
from typing import Any

import torch

from neutral_train.backend.contracts import Array, Backend, Clock, Model, Rates
from neutral_train.optim import OptimizerSpec
from neutral_train_torch._arrays import TorchArrays
from neutral_train_torch._losses import LOSSES
from neutral_train_torch._model import TorchModel
from neutral_train_torch._optimizer import TorchOptimizer
from neutral_train_torch._precision import TorchPrecision
from neutral_train_torch._rates import TorchClock, TorchRates
from neutral_train_torch._rules import build_optimizer
from neutral_train_torch.recipes._classification import MODELS


class TorchBackend(Backend):
    name = "torch"
    arrays = TorchArrays()

    def is_model(self, value: object) -> bool:
        return isinstance(value, torch.nn.Module)

    def model(self, native: Any) -> TorchModel:
        return TorchModel(native)

    def optimizer(self, optimizer: Any, model: Model) -> TorchOptimizer:
        if isinstance(optimizer, OptimizerSpec):
            optimizer = build_optimizer(optimizer, model)
        return TorchOptimizer(optimizer, model.unwrapped)

    def precision(self, model: Model, low_type: str | None) -> TorchPrecision:
        return TorchPrecision(model, low_type)

    def named_loss(self, name: str) -> Callable[..., Array]:
        return LOSSES[name]

    def rates(self, native_optimizer: Any) -> TorchRates:
        return TorchRates(native_optimizer)

    def clock(self, native_scheduler: Any, rates: Rates | None) -> Clock:
        return TorchClock(native_scheduler, rates)

    def samplers(self, loader: object) -> list[Any]:
        if not isinstance(loader, torch.utils.data.DataLoader):
            return []
        batches = loader.batch_sampler
        return [loader.sampler, batches, getattr(batches, "sampler", None), loader.dataset]

    def builtin_model(self, name: str) -> Callable[..., Any] | None:
        return MODELS.get(name)
