"""A toy framework in NumPy, to have something to write a backend for."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np


class Tensor:
    """`backward` takes the gradient with respect to `values`, and passes it on."""

    def __init__(self, values: Any, backward: Callable[[Any], None] | None = None) -> None:
        self.values = np.array(values)
        self.shape = self.values.shape
        self.backward = backward or (lambda gradient: None)


class Parameter(Tensor):
    def __init__(self, values: Any) -> None:
        super().__init__(values, self._add_gradient)
        self.gradient: Any = None
        self.frozen = False

    def _add_gradient(self, gradient: Any) -> None:
        if not self.frozen:
            self.gradient = gradient if self.gradient is None else self.gradient + gradient


class Layer:
    training = False
    frozen = False

    def __call__(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def walk(self, prefix: str = "") -> Iterator[tuple[str, "Layer"]]:
        yield prefix, self

    def tensors(self) -> dict[str, Tensor]:
        return {
            prefix + name: value
            for prefix, layer in self.walk()
            for name, value in vars(layer).items()
            if isinstance(value, Tensor)
        }


class Sequential(Layer):
    def __init__(self, layers: list[Layer]) -> None:
        self.layers = layers

    def __call__(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)
        return x

    def walk(self, prefix: str = "") -> Iterator[tuple[str, Layer]]:
        for number, layer in enumerate(self.layers):
            yield from layer.walk(f"{prefix}{number}.")


class Dense(Layer):
    def __init__(self, weight: Any, bias: Any) -> None:
        self.weight, self.bias = Parameter(weight), Parameter(bias)

    def __call__(self, x: Tensor) -> Tensor:
        def backward(gradient: Any) -> None:
            self.weight.backward(gradient.T @ x.values)
            self.bias.backward(gradient.sum(0))
            x.backward(gradient @ self.weight.values)

        return Tensor(x.values @ self.weight.values.T + self.bias.values, backward)


class Tanh(Layer):
    def __call__(self, x: Tensor) -> Tensor:
        y = np.tanh(x.values)
        return Tensor(y, lambda gradient: x.backward(gradient * (1 - y * y)))


class Centre(Layer):
    """BatchNorm's simplest relative: it subtracts the mean and adds a shift."""

    def __init__(self, features: int) -> None:
        self.bias, self.running_mean = Parameter(np.zeros(features)), Tensor(np.zeros(features))

    def __call__(self, x: Tensor) -> Tensor:
        from_batch = self.training and not self.frozen
        mean = x.values.mean(0) if from_batch else self.running_mean.values.copy()
        self.running_mean.values += 0.1 * (mean - self.running_mean.values)

        def backward(gradient: Any) -> None:
            self.bias.backward(gradient.sum(0))
            x.backward(gradient - from_batch * gradient.mean(0))

        return Tensor(x.values - mean + self.bias.values, backward)


def loss(name: str, output: Tensor, target: Tensor) -> Tensor:
    y, t = output.values, target.values
    if name == "cross_entropy":
        t = t if t.ndim == 2 else 1.0 * (t[:, None] == np.arange(y.shape[1]))
        logs = y - np.logaddexp.reduce(y, axis=1, keepdims=True)
        terms, slopes, count = -t * logs, np.exp(logs) * t.sum(1, keepdims=True) - t, t.sum()
    elif name == "bce_with_logits":
        terms, slopes, count = np.logaddexp(0, y) - y * t, 1 / (1 + np.exp(-y)) - t, y.size
    else:
        power = 2 if name == "mse" else 1
        slopes = power * np.abs(y - t) ** (power - 1) * np.sign(y - t)
        terms, count = np.abs(y - t) ** power, y.size
    return Tensor(terms.sum() / count, lambda gradient: output.backward(gradient * slopes / count))
