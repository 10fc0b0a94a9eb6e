"""What a training step means, in plain NumPy and float64. Backends are held against this."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from neutral_train import optim

Values = NDArray[Any]


def loss_and_gradient(name: str, output: Values, target: Values) -> tuple[float, Values]:
    """Return a named loss, and its gradient with respect to `output`."""
    if name == "cross_entropy":
        exponentials = np.exp(output - output.max(axis=1, keepdims=True))
        probabilities = exponentials / exponentials.sum(axis=1, keepdims=True)
        if target.ndim == 1:
            target = (target[:, None] == np.arange(output.shape[1])).astype(float)
        count = target.sum()  # An ignored label has a row of zeros.
        gradient = probabilities * target.sum(axis=1, keepdims=True) - target
        return -(target * np.log(probabilities)).sum() / count, gradient / count
    error = output - target
    losses, gradient = {
        "mse": (error**2, 2 * error),
        "l1": (np.abs(error), np.sign(error)),
        "bce_with_logits": (
            np.logaddexp(0, output) - output * target,
            (1 + np.tanh(output / 2)) / 2 - target,
        ),
    }[name]
    return losses.mean(), gradient / output.size


def network_gradients(weights: Sequence[Values], inputs: Values, targets: Values) -> list[Values]:
    """For dense, tanh, dense under "mse". `weights` is [weight, bias, weight, bias]."""
    first, first_bias, second, second_bias = weights
    hidden = np.tanh(inputs @ first.T + first_bias)
    _, at_output = loss_and_gradient("mse", hidden @ second.T + second_bias, targets)
    at_hidden = at_output @ second * (1 - hidden**2)
    return [at_hidden.T @ inputs, at_hidden.sum(0), at_output.T @ hidden, at_output.sum(0)]


def clip_by_norm(gradients: Sequence[Values], max_norm: float) -> list[Values]:
    norm = np.sqrt(sum((gradient**2).sum() for gradient in gradients))
    return [gradient * min(1.0, max_norm / (norm + 1e-6)) for gradient in gradients]


class ReferenceOptimizer:
    """The update rule and the optimizer state of one parameter."""

    def __init__(self, spec: optim.SGD | optim.Adam | optim.RMSprop) -> None:
        self._spec = spec
        self._step = 0
        self._buffer = self._mean = self._square = np.zeros(())

    def updated(self, weight: Values, gradient: Values, lr: float, decay: float) -> Any:
        spec = self._spec
        self._step += 1
        if isinstance(spec, optim.AdamW):
            weight = weight * (1 - lr * decay)
        else:
            gradient = gradient + decay * weight
        if isinstance(spec, optim.SGD):
            self._buffer = spec.momentum * self._buffer + gradient
            direction = gradient + spec.momentum * self._buffer if spec.nesterov else self._buffer
        elif isinstance(spec, optim.Adam):
            beta1, beta2 = spec.betas
            self._average(gradient, beta1, beta2)
            mean = self._mean / (1 - beta1**self._step)
            direction = mean / (np.sqrt(self._square / (1 - beta2**self._step)) + spec.eps)
        else:
            self._average(gradient, spec.alpha, spec.alpha)
            variance = self._square - self._mean**2 if spec.centered else self._square
            direction = spec.momentum * self._buffer + gradient / (np.sqrt(variance) + spec.eps)
            self._buffer = direction
        return weight - lr * direction

    def _average(self, gradient: Values, for_mean: float, for_square: float) -> None:
        self._mean = for_mean * self._mean + (1 - for_mean) * gradient
        self._square = for_square * self._square + (1 - for_square) * gradient**2
