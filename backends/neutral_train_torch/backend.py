"""The factory of PyTorch's roles."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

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
from neutral_train_torch import loaders, settings, sharded
from neutral_train_torch.arrays import TorchArrays
from neutral_train_torch.grad_sync import TorchGradSync
from neutral_train_torch.inspector import TorchInspector
from neutral_train_torch.losses import LOSSES
from neutral_train_torch.metrics import TorchMetric, has_state
from neutral_train_torch.model import TorchModel
from neutral_train_torch.optimizer import TorchOptimizer
from neutral_train_torch.precision import TorchPrecision
from neutral_train_torch.profiler import profiled
from neutral_train_torch.rates import TorchClock, TorchRates
from neutral_train_torch.recipes import centernet, classification
from neutral_train_torch.reductions import reduction_of
from neutral_train_torch.spec_optimizer import build_optimizer


class TorchBackend(Backend):
    name = "torch"
    arrays = TorchArrays()

    reduction = staticmethod(reduction_of)
    without_padding = staticmethod(loaders.without_padding)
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
        return isinstance(value, torch.nn.Module)

    def model(self, native: torch.nn.Module) -> TorchModel:
        return (sharded.ShardedModel if sharded.fsdp_modules(native) else TorchModel)(native)

    def optimizer(self, optimizer: Any, model: Any) -> TorchOptimizer:
        if isinstance(optimizer, OptimizerSpec):
            optimizer = build_optimizer(optimizer, model)
        kind = (
            sharded.ShardedOptimizer if isinstance(model, sharded.ShardedModel) else TorchOptimizer
        )
        wrapped = kind(optimizer, model.unwrapped)
        model.optimizers.append(optimizer)
        return wrapped

    def precision(self, model: Any, low_type: str | None) -> TorchPrecision:
        return TorchPrecision(model, low_type)

    def grad_sync(self, model: Model, optimizers: Any, ranks: Communicator) -> GradSync:
        sharded.refuse_other_parallelism(model.native)
        kind = sharded.ShardedGradSync if isinstance(model, sharded.ShardedModel) else TorchGradSync
        return kind(model, optimizers, ranks)

    def inspector(self, model: Model) -> TorchInspector:
        return TorchInspector(model)

    def named_loss(self, name: str) -> Callable[..., Array]:
        return LOSSES[name]

    def stateful_metric(self, native: Any) -> TorchMetric | None:
        return TorchMetric(native) if has_state(native) else None

    def rates(self, native_optimizer: Any) -> TorchRates:
        return TorchRates(native_optimizer)

    def clock(self, native_scheduler: Any, rates: Rates | None) -> Clock:
        return TorchClock(native_scheduler, rates)

    def native_name(self, name: str, is_norm: bool) -> str:
        path, dot, last = name.rpartition(".")
        return path + dot + {"gamma": "weight", "beta": "bias"}.get(last, last) if is_norm else name

    def save_weights(self, state: Mapping[str, Array], path: Path) -> None:
        on_host = {n: a.detach().cpu() if torch.is_tensor(a) else a for n, a in state.items()}
        with path.open("wb") as file:
            torch.save(on_host, file)

    def builtin_model(self, name: str) -> Callable[..., Any] | None:
        return {**classification.MODELS, **centernet.MODELS}.get(name)
