"""The factory of MXNet's roles."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from mxnet import cpu, gluon, io, metric, nd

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
from neutral_train_mxnet import data_iters, loaders, settings
from neutral_train_mxnet.arrays import MXNetArrays
from neutral_train_mxnet.grad_sync import MXNetGradSync
from neutral_train_mxnet.inspector import MXNetInspector
from neutral_train_mxnet.losses import LOSSES
from neutral_train_mxnet.metrics import MXNetMetric
from neutral_train_mxnet.model import MXNetModel, refuse_the_other_mode, stand_ins
from neutral_train_mxnet.native_optimizer import NativeOptimizer
from neutral_train_mxnet.numpy_mode import classic
from neutral_train_mxnet.optimizer import MXNetOptimizer
from neutral_train_mxnet.precision import MXNetPrecision
from neutral_train_mxnet.profiler import profiled
from neutral_train_mxnet.rates import MXNetClock, MXNetRates
from neutral_train_mxnet.recipes import centernet, classification
from neutral_train_mxnet.spec_optimizer import SpecOptimizer


class MXNetBackend(Backend):
    name = "mxnet"
    arrays = MXNetArrays()

    profiled = staticmethod(profiled)
    loader_parts = staticmethod(loaders.loader_parts)
    with_batch_sampler = staticmethod(loaders.with_batch_sampler)
    dataset_arrays = staticmethod(loaders.dataset_arrays)
    samplers = staticmethod(loaders.samplers)
    loader_state = staticmethod(loaders.loader_state)
    load_loader_state = staticmethod(loaders.load_loader_state)
    loader_caveat = staticmethod(loaders.loader_caveat)
    layer_attributes = staticmethod(settings.layer_attributes)
    optimizer_settings = staticmethod(settings.optimizer_settings)

    def is_model(self, value: object) -> bool:
        return isinstance(value, gluon.Block)

    def model(self, native: Any) -> MXNetModel:
        return MXNetModel(native)

    def inference_model(self, native: Any) -> Model:
        return stand_ins.get(native, lambda: None)() or MXNetModel(native)

    def optimizer(self, optimizer: Any, model: Model) -> MXNetOptimizer:
        if isinstance(optimizer, OptimizerSpec):
            return SpecOptimizer(optimizer, model)
        return NativeOptimizer(optimizer, model)

    def precision(self, model: Model, low_type: str | None) -> MXNetPrecision:
        return MXNetPrecision(model, low_type)

    def grad_sync(self, model: Model, optimizers: Any, ranks: Communicator) -> GradSync:
        return MXNetGradSync(model, optimizers, ranks)

    def inspector(self, model: Model) -> MXNetInspector:
        refuse_the_other_mode(model.native)
        return MXNetInspector(model)

    def named_loss(self, name: str) -> Callable[..., Array]:
        return LOSSES[name]

    def stateful_metric(self, native: Any) -> MXNetMetric | None:
        return MXNetMetric(native) if isinstance(native, metric.EvalMetric) else None

    def rates(self, native_optimizer: Any) -> MXNetRates:
        return MXNetRates(native_optimizer)

    def clock(self, native_scheduler: Any, rates: Rates | None) -> Clock:
        return MXNetClock(native_scheduler, rates)

    def start_pass(self, loader: Any) -> Iterator[Any]:
        return data_iters.start_pass(loader) if isinstance(loader, io.DataIter) else iter(loader)

    def native_name(self, name: str, is_norm: bool) -> str | None:
        path, dot, last = name.rpartition(".")
        if last == "num_batches_tracked":
            return None
        return path + dot + {"weight": "gamma", "bias": "beta"}.get(last, last) if is_norm else name

    def save_weights(self, state: Mapping[str, Array], path: Path) -> None:
        # MXNet writes the format of the mode that it is in.
        nd.save(str(path), {name: classic(a).as_in_context(cpu()) for name, a in state.items()})

    def builtin_model(self, name: str) -> Callable[..., Any] | None:
        return {**classification.MODELS, **centernet.MODELS}.get(name)
