"""The factory of MXNet's roles."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mxnet import cpu, gluon, nd

from neutral_train._weight_names import BATCH_COUNTER
from neutral_train.backend.contracts import (
    Array,
    Backend,
    Clock,
    Communicator,
    GradSync,
    Model,
    Rates,
)
from neutral_train.optim import OptimizerSpec
from neutral_train_mxnet._arrays import MXNetArrays
from neutral_train_mxnet._grad_sync import MXNetGradSync
from neutral_train_mxnet._graphs import MXNetGraphs
from neutral_train_mxnet._inspector import MXNetInspector
from neutral_train_mxnet._losses import LOSSES
from neutral_train_mxnet._model import MXNetModel
from neutral_train_mxnet._native_optimizer import NativeOptimizer
from neutral_train_mxnet._optimizer import MXNetOptimizer
from neutral_train_mxnet._precision import MXNetPrecision
from neutral_train_mxnet._rates import MXNetClock, MXNetRates
from neutral_train_mxnet._spec_optimizer import SpecOptimizer
from neutral_train_mxnet.recipes import _centernet, _classification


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

    def grad_sync(self, model: Model, optimizer: Any, ranks: Communicator) -> GradSync:
        return MXNetGradSync(model, optimizer, ranks)

    def inspector(self, model: Model) -> MXNetInspector:
        return MXNetInspector(model)

    def named_loss(self, name: str) -> Callable[..., Array]:
        return LOSSES[name]

    def rates(self, native_optimizer: Any) -> MXNetRates:
        return MXNetRates(native_optimizer)

    def clock(self, native_scheduler: Any, rates: Rates | None) -> Clock:
        return MXNetClock(native_scheduler, rates)

    def samplers(self, loader: object) -> list[Any]:
        if not isinstance(loader, gluon.data.DataLoader):
            return []
        batches = getattr(loader, "_batch_sampler", None)  # A subclass may have neither.
        return [batches, getattr(batches, "_sampler", None), getattr(loader, "_dataset", None)]

    def loader_state(self, loader: object) -> list[int] | None:
        # With last_batch="rollover", the samples left over from the last pass.
        left_over = getattr(getattr(loader, "_batch_sampler", None), "_prev", None)
        return None if left_over is None else [int(index) for index in left_over]

    def load_loader_state(self, loader: Any, state: list[int]) -> None:
        if self.loader_state(loader) is not None:
            loader._batch_sampler._prev = list(state)

    def loader_caveat(self, loader: Any) -> str | None:
        if not isinstance(loader, gluon.data.DataLoader):
            return "an mx.io iterator keeps an order of its own, which cannot be saved."
        if loader._num_workers:
            return "Gluon's workers are not seeded, so random transforms in them will differ."
        return None

    def native_name(self, name: str, is_norm: bool) -> str | None:
        path, dot, last = name.rpartition(".")
        if last == BATCH_COUNTER:
            return None
        return path + dot + {"weight": "gamma", "bias": "beta"}.get(last, last) if is_norm else name

    def save_weights(self, state: Mapping[str, Array], path: Path) -> None:
        nd.save(str(path), {name: array.as_in_context(cpu()) for name, array in state.items()})

    def builtin_model(self, name: str) -> Callable[..., Any] | None:
        return {**_classification.MODELS, **_centernet.MODELS}.get(name)

    def _graph_runner(self) -> MXNetGraphs:
        return MXNetGraphs()
