"""The factory of MXNet's roles."""

from collections.abc import Callable
from typing import Any

from mxnet import gluon

from neutral_train.backend.contracts import Array, Backend, Clock, Model, Rates
from neutral_train.optim import OptimizerSpec
from neutral_train_mxnet._arrays import MXNetArrays
from neutral_train_mxnet._losses import LOSSES
from neutral_train_mxnet._model import MXNetModel
from neutral_train_mxnet._native_optimizer import NativeOptimizer
from neutral_train_mxnet._optimizer import MXNetOptimizer
from neutral_train_mxnet._precision import MXNetPrecision
from neutral_train_mxnet._rates import MXNetClock, MXNetRates
from neutral_train_mxnet._spec_optimizer import SpecOptimizer
from neutral_train_mxnet.recipes._classification import MODELS


class MXNetBackend(Backend):
    name = "mxnet"
    arrays = MXNetArrays()

    def is_model(self, value: object) -> bool:
        return isinstance(value, gluon.Block)

    def model(self, native: Any) -> MXNetModel:
        return MXNetModel(native)

    def optimizer(self, optimizer: Any, model: Model) -> MXNetOptimizer:
        if isinstance(optimizer, OptimizerSpec):
            return SpecOptimizer(optimizer, model)
        return NativeOptimizer(optimizer, model)

    def precision(self, model: Model, low_type: str | None) -> MXNetPrecision:
        return MXNetPrecision(model, low_type)

    def named_loss(self, name: str) -> Callable[..., Array]:
        return LOSSES[name]

    def rates(self, native_optimizer: Any) -> MXNetRates:
        return MXNetRates(native_optimizer)

    def clock(self, native_scheduler: Any, rates: Rates | None) -> Clock:
        return MXNetClock(native_scheduler, rates)

    def samplers(self, loader: object) -> list[Any]:
        if not isinstance(loader, gluon.data.DataLoader):
            return []
        batches = loader._batch_sampler
        return [batches, getattr(batches, "_sampler", None), loader._dataset]

    def builtin_model(self, name: str) -> Callable[..., Any] | None:
        return MODELS.get(name)
