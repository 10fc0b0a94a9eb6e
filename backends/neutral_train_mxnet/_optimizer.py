"""Gradients. The two subclasses add the update: MXNet's own rules, or PyTorch's."""

import math
from collections.abc import Sequence

import numpy as np
from mxnet import nd
from mxnet.base import MXNetError

from neutral_train.backend.contracts import Array, Optimizer
from neutral_train.errors import UsageError
from neutral_train_mxnet._arrays import dense, host_view, is_on_host
from neutral_train_mxnet._blocks import Parameter
from neutral_train_mxnet._rates import representable

_SIGNS_OF_NO_GRADIENT = ("not in a computational graph", "no inputs in computation graph")


class MXNetOptimizer(Optimizer):
    def __init__(self, parameters: dict[str, Parameter]) -> None:
        self._parameters = parameters
        # The parameters that backward reached. The others' gradient arrays hold old values.
        self._reached: dict[str, Parameter] = {}

    def _gradients(self) -> list[Array]:
        return [parameter._grad[0] for parameter in self._reached.values()]

    def backward(self, loss: Array) -> None:
        try:
            loss.backward()
        except MXNetError as error:
            if not any(sign in str(error) for sign in _SIGNS_OF_NO_GRADIENT):
                raise
            raise UsageError(
                "The loss does not depend on any trainable parameter. Look for detach(), "
                "asnumpy(), autograd.pause() or a model that is frozen throughout."
            ) from None
        self.note_reached()

    def note_reached(self) -> None:
        self._reached = {
            name: parameter
            for name, parameter in self._parameters.items()
            if parameter._grad is not None and parameter._data[0]._fresh_grad
        }

    def read(self, scalars: Sequence[Array], clipping: bool) -> tuple[list[float], float]:
        gradients = [dense(gradient) for gradient in self._gradients()]
        if clipping and gradients and is_on_host(gradients[0]):
            # On a CPU `multi_sum_sq` is a plain float32 running sum: 0.2% off at 2e6 elements.
            flat = [host_view(gradient).ravel() for gradient in gradients]
            squares = sum(float(np.einsum("i,i", each, each, dtype=np.float64)) for each in flat)
            return _read(scalars), math.sqrt(squares)
        values = _read([*scalars, *sums_of_squares(gradients)])
        return values[: len(scalars)], math.sqrt(sum(values[len(scalars) :]))

    def clip_by_norm(self, max_norm: float, norm: float) -> None:
        factor = max_norm / (norm + 1e-6)
        if factor < 1:
            self.scale_gradients(factor)

    def scale_gradients(self, factor: float) -> None:
        for gradient in self._gradients():
            nd._internal._mul_scalar(gradient, scalar=representable(factor), out=gradient)

    def clip_by_value(self, limit: float) -> None:
        for gradient in self._gradients():
            nd.clip(gradient, -limit, limit, out=gradient)

    def zero_gradients(self) -> None:
        for parameter in self._parameters.values():
            if parameter._grad is not None:
                parameter._data[0]._fresh_grad = False
                if parameter._grad_req == "add":  # With "write", backward overwrites them.
                    parameter.zero_grad()
        self._reached = {}

    def state_names(self) -> set[str]:
        return set(self._parameters)


def sums_of_squares(arrays: Sequence[Array]) -> list[Array]:
    """Queue each array's sum of squares. The results come as one vector for each type."""
    by_type: dict[object, list[Array]] = {}
    for array in arrays:
        by_type.setdefault(array.dtype, []).append(array)
    return [nd.multi_sum_sq(*same, num_arrays=len(same)) for same in by_type.values()]


def _read(vectors: Sequence[Array]) -> list[float]:
    if not vectors:
        return []
    if len({vector.dtype for vector in vectors}) > 1:
        vectors = [vector.astype("float64", copy=False) for vector in vectors]
    joined = vectors[0] if len(vectors) == 1 else nd.concat(*vectors, dim=0)
    values: list[float] = joined.asnumpy().tolist()
    return values
