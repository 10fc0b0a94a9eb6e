"""The factory of PyTorch's roles."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from neutral_train.backend.contracts import (
    Array,
    Backend,
    Clock,
    Communicator,
    GradSync,
    LoaderParts,
    Model,
    Optimizer,
    Rates,
    Reduction,
)
from neutral_train.optim import OptimizerSpec
from neutral_train_torch import loaders, settings
from neutral_train_torch.arrays import TorchArrays
from neutral_train_torch.grad_sync import TorchGradSync
from neutral_train_torch.inspector import TorchInspector
from neutral_train_torch.losses import LOSSES
from neutral_train_torch.metrics import TorchMetric, has_state
from neutral_train_torch.model import TorchModel
from neutral_train_torch.optimizer import TorchOptimizer
from neutral_train_torch.precision import TorchPrecision
from neutral_train_torch.rates import TorchClock, TorchRates
from neutral_train_torch.recipes import centernet, classification
from neutral_train_torch.reductions import reduction_of
from neutral_train_torch.rules import build_optimizer


class TorchBackend(Backend):
    name = "torch"
    arrays = TorchArrays()

    def is_model(self, value: object) -> bool:
        return isinstance(value, torch.nn.Module)

    def model(self, native: Any) -> TorchModel:
        return TorchModel(native)

    def optimizer(self, optimizer: Any, model: Any) -> TorchOptimizer:
        if isinstance(optimizer, OptimizerSpec):
            optimizer = build_optimizer(optimizer, model)
        wrapped = TorchOptimizer(optimizer, model.unwrapped)
        model.optimizer = optimizer
        return wrapped

    def precision(self, model: Any, low_type: str | None) -> TorchPrecision:
        return TorchPrecision(model, low_type)

    def grad_sync(self, model: Model, optimizer: Optimizer, ranks: Communicator) -> GradSync:
        return TorchGradSync(model, optimizer, ranks)

    def inspector(self, model: Model) -> TorchInspector:
        return TorchInspector(model)

    def named_loss(self, name: str) -> Callable[..., Array]:
        return LOSSES[name]

    def reduction(self, loss: Callable[..., Any]) -> Reduction:
        return reduction_of(loss)

    def stateful_metric(self, native: Any) -> TorchMetric | None:
        return TorchMetric(native) if has_state(native) else None

    def rates(self, native_optimizer: Any) -> TorchRates:
        return TorchRates(native_optimizer)

    def clock(self, native_scheduler: Any, rates: Rates | None) -> Clock:
        return TorchClock(native_scheduler, rates)

    def loader_parts(self, loader: object) -> LoaderParts | None:
        return loaders.loader_parts(loader)

    def with_batch_sampler(self, loader: Any, sampler: Iterable[list[int]]) -> Any:
        return loaders.with_batch_sampler(loader, sampler)

    def dataset_arrays(self, dataset: object) -> list[Array] | None:
        return list(dataset.tensors) if type(dataset) is torch.utils.data.TensorDataset else None

    def samplers(self, loader: object) -> list[Any]:
        return loaders.parts(loader)

    def loader_state(self, loader: object) -> list[Any]:
        return [generator.get_state().numpy() for generator in loaders.own_generators(loader)]

    def load_loader_state(self, loader: object, state: list[Any]) -> None:
        for generator, values in zip(loaders.own_generators(loader), state, strict=False):
            generator.set_state(torch.tensor(values))

    def loader_caveat(self, loader: object) -> str | None:
        return loaders.caveat(loader)

    def without_padding(self, loader: object) -> AbstractContextManager[object]:
        return loaders.without_padding(loader)

    def layer_attributes(self, layer: Any) -> dict[str, Any]:
        return settings.layer_attributes(layer)

    def optimizer_settings(self, native_optimizer: Any) -> dict[str, Any]:
        return settings.optimizer_settings(native_optimizer)

    def native_name(self, name: str, is_norm: bool) -> str:
        path, dot, last = name.rpartition(".")
        return path + dot + {"gamma": "weight", "beta": "bias"}.get(last, last) if is_norm else name

    def save_weights(self, state: Mapping[str, Array], path: Path) -> None:
        on_host = {n: a.detach().cpu() if torch.is_tensor(a) else a for n, a in state.items()}
        with path.open("wb") as file:
            torch.save(on_host, file)

    def builtin_model(self, name: str) -> Callable[..., Any] | None:
        return {**classification.MODELS, **centernet.MODELS}.get(name)
