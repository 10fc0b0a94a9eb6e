"""A whole backend for toynet, from public names only. The contracts say what each method owes."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import toynet
from toynet import Tensor

from neutral_train import optim
from neutral_train.backend import contracts
from neutral_train.backend.helpers import ListedRates, parameter_groups
from neutral_train.errors import UsageError


class Arrays(contracts.Arrays):
    def is_array(self, value: object) -> bool:
        return isinstance(value, Tensor)

    def is_float(self, array: Tensor) -> bool:
        return array.values.dtype.kind == "f"

    def from_numpy(self, values: Any, device: str) -> Tensor:
        return Tensor(values)

    def to_numpy(self, array: Tensor) -> Any:
        return array.values

    def mean(self, array: Tensor) -> Tensor:
        share = np.full(array.shape, 1 / array.values.size)
        return Tensor(array.values.mean(), lambda gradient: array.backward(gradient * share))

    def copy(self, array: Tensor) -> Tensor:
        return Tensor(array.values)

    def assign(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        for target, source in zip(targets, sources, strict=True):
            target.values[...] = source.values

    def move_towards(self, targets: Sequence[Tensor], sources: Sequence[Tensor], by: float) -> None:
        for target, source in zip(targets, sources, strict=True):
            target.values += by * (source.values - target.values)

    def seed(self, seed: int) -> None:
        """toynet has no generator of its own."""

    def random_state(self) -> dict[str, Any]:
        return {}

    def set_random_state(self, state: Any) -> None:
        """toynet has no generator of its own."""


class Model(contracts.Model):
    def __init__(self, native: toynet.Layer) -> None:
        self.native = native

    @property
    def float_type(self) -> str:
        return next(iter(self.state().values())).values.dtype.name

    @contextmanager
    def in_mode(self, training: bool) -> Iterator[None]:
        before = {layer: layer.training for _, layer in self.native.walk()}
        for layer in before:
            layer.training = training
        try:
            yield
        finally:
            for layer, was_training in before.items():
                layer.training = was_training

    def evaluating(self) -> Any:
        return self.in_mode(training=False)

    def parameters(self) -> dict[str, contracts.Parameter]:
        norms = [layer.bias for _, layer in self.native.walk() if isinstance(layer, toynet.Centre)]
        return {
            name: contracts.Parameter(tensor, not tensor.frozen, tensor in norms)
            for name, tensor in self.state().items()
            if isinstance(tensor, toynet.Parameter)
        }

    def set_frozen(self, frozen: bool) -> None:
        for part in (*self.state().values(), *(layer for _, layer in self.native.walk())):
            part.frozen = frozen

    def statistics(self) -> "Statistics":
        return Statistics({name: t for name, t in self.state().items() if "running" in name})

    def state(self) -> dict[str, Tensor]:
        return self.native.tensors()

    def load_state(self, state: Mapping[str, Any]) -> None:
        for name, values in state.items():
            self.state()[name].values[...] = values


class Statistics(contracts.Statistics):
    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._tensors = tensors

    def remember(self) -> None:
        self._saved = {name: tensor.values.copy() for name, tensor in self._tensors.items()}

    def restore(self) -> None:
        for name, values in self._saved.items():
            self._tensors[name].values[...] = values

    def watched(self) -> dict[str, Tensor]:
        return self._tensors


class Precision(contracts.Precision):
    def __init__(self, model: Model) -> None:
        self._model = model

    def training_scope(self) -> Any:
        return self._model.in_mode(training=True)


class Optimizer(contracts.Optimizer):
    def __init__(self, spec: Any, model: Model) -> None:
        parameters = model.parameters()
        self.native, self.kind, self._spec = self, type(spec).__name__, spec
        self._parameters = {name: parameter.native for name, parameter in parameters.items()}
        self._groups = parameter_groups(spec, parameters)
        self.rates = ListedRates(self, [group.lr for group in self._groups])
        self._slots: dict[str, dict[str, Any]] = {}

    def _reached(self) -> dict[str, toynet.Parameter]:
        return {name: p for name, p in self._parameters.items() if p.gradient is not None}

    def backward(self, loss: Tensor, factor: float) -> None:
        loss.backward(factor)

    def hold_gradients(self, scalars: Sequence[Tensor]) -> list[float]:
        return [scalar.values.item() for scalar in scalars]  # toynet adds gradients up by itself.

    def settle_gradients(self, factor: float) -> None:
        for parameter in self._reached().values():
            parameter.gradient = parameter.gradient * factor

    def read(
        self, scalars: Sequence[Tensor], watched: Mapping[str, Tensor], clipping: bool
    ) -> contracts.Reading:
        squares = {name: (p.gradient**2).sum() for name, p in self._reached().items()}
        return contracts.Reading(
            [scalar.values.item() for scalar in scalars],
            float(np.sqrt(sum(squares.values()))),
            [name for name, square in squares.items() if not np.isfinite(square)],
            [name for name, tensor in watched.items() if not np.isfinite(tensor.values).all()],
        )

    def clip_by_value(self, limit: float) -> None:
        for parameter in self._reached().values():
            parameter.gradient = parameter.gradient.clip(-limit, limit)

    def step(self) -> None:
        reached = self._reached()
        for group, lr in zip(self._groups, self.rates.get_rates(), strict=True):
            for name in filter(reached.__contains__, group.names):
                weight, gradient = reached[name].values, reached[name].gradient
                if isinstance(self._spec, optim.AdamW):
                    weight *= 1 - lr * group.weight_decay
                else:
                    gradient = gradient + group.weight_decay * weight
                weight -= lr * self._direction(gradient, self._slots.setdefault(name, {}))

    def _direction(self, gradient: Any, slots: dict[str, Any]) -> Any:
        def running(slot: str, keep: float, new: Any) -> Any:
            slots[slot] = keep * slots.get(slot, 0) + new
            return slots[slot]

        spec = self._spec
        if isinstance(spec, optim.Adam):
            (first, second), step = spec.betas, running("step", 1, 1)
            mean = running("exp_avg", first, (1 - first) * gradient) / (1 - first**step)
            square = running("exp_avg_sq", second, (1 - second) * gradient**2) / (1 - second**step)
            return mean / (np.sqrt(square) + spec.eps)
        if isinstance(spec, optim.RMSprop):
            square = running("square_avg", spec.alpha, (1 - spec.alpha) * gradient**2)
            if spec.centered:
                square = square - running("grad_avg", spec.alpha, (1 - spec.alpha) * gradient) ** 2
            gradient = gradient / (np.sqrt(square) + spec.eps)
        buffer = running("momentum_buffer", spec.momentum, gradient)
        return gradient + spec.momentum * buffer if getattr(spec, "nesterov", False) else buffer

    def zero_gradients(self) -> None:
        for parameter in self._parameters.values():
            parameter.gradient = None

    def state(self) -> dict[str, Any]:
        return {"parameters": self._slots}

    def state_names(self) -> set[str]:
        return set(self._parameters)

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._slots = state["parameters"]


class Backend(contracts.Backend):
    name = "toynet"
    arrays = Arrays()

    def is_model(self, value: object) -> bool:
        return isinstance(value, toynet.Layer)

    def model(self, native: toynet.Layer) -> Model:
        return Model(native)

    def optimizer(self, optimizer: Any, model: Any) -> Optimizer:
        return Optimizer(optimizer, model)

    def precision(self, model: Any, low_type: str | None) -> Precision:
        if low_type is not None:
            raise UsageError("toynet has no mixed precision: leave enable_amp off.")
        return Precision(model)

    def named_loss(self, name: str) -> Any:
        return functools.partial(toynet.loss, name)


class Framework(contracts.Framework):
    name = "toynet"
    title = "toynet"

    def load(self) -> Backend:
        return Backend()


framework = Framework()
