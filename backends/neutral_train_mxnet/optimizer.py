"""Gradients. The two subclasses add the update: MXNet's own rules, or PyTorch's."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from mxnet import nd
from mxnet.base import MXNetError
from numpy.typing import NDArray

from neutral_train.backend.contracts import Array, Optimizer, Reading
from neutral_train.errors import UsageError
from neutral_train_mxnet.arrays import dense
from neutral_train_mxnet.blocks import Parameter, has_fresh_gradient
from neutral_train_mxnet.host_views import HostViews
from neutral_train_mxnet.multi_tensor import flush_subnormal
from neutral_train_mxnet.numpy_mode import classic, is_numpy

_SIGNS_OF_NO_GRADIENT = ("not in a computational graph", "no inputs in computation graph")


def has_no_gradient(error: MXNetError) -> bool:
    return any(sign in str(error) for sign in _SIGNS_OF_NO_GRADIENT)


class MXNetOptimizer(Optimizer):
    def __init__(self, parameters: dict[str, Parameter]) -> None:
        self.named = parameters
        # The parameters that backward reached. The others' gradient arrays hold old values.
        self._with_gradient: dict[str, Parameter] = {}
        self._accumulated: dict[str, Array] = {}  # Sums over the earlier batches of an update.
        self._host_views = HostViews()

    def _gradients(self) -> list[Array]:
        return [parameter._grad[0] for parameter in self._with_gradient.values()]

    def backward(self, loss: Array, factor: float) -> None:
        if not factor:
            return
        try:
            weight = None if factor == 1 else nd.full(loss.shape, factor, loss.ctx, loss.dtype)
            loss.backward(weight)
        except MXNetError as error:
            if not has_no_gradient(error):
                raise
            raise UsageError(
                "The loss does not depend on any trainable parameter. Look for detach(), "
                "asnumpy(), autograd.pause() or a model that is frozen throughout."
            ) from None

    def collect_gradients(self) -> None:
        self._with_gradient = {n: p for n, p in self.named.items() if has_fresh_gradient(p)}

    def hold_gradients(self, scalars: Sequence[Array]) -> list[float]:
        # Not grad_req="add": that would change the user's parameters, and not every operator's
        # backward honours it.
        self.collect_gradients()
        for name, parameter in self._with_gradient.items():
            gradient = parameter._grad[0]
            self._accumulated[name] = (
                self._accumulated[name] + gradient if name in self._accumulated else gradient.copy()
            )
        self._forget_backward()
        values = _to_floats(scalars)
        for total in self._accumulated.values():  # Or backward's work would pile up in the queue.
            total.wait_to_read()
        return values

    def parameters(self) -> list[Parameter]:
        return list(self.named.values())

    def take_gradients(self) -> dict[str, Array]:
        self.hold_gradients([])
        gradients, self._accumulated = self._accumulated, {}
        return gradients

    def add_gradients(self, gradients: Mapping[str, Array]) -> None:
        for name, gradient in gradients.items():
            held = self._accumulated.get(name)
            self._accumulated[name] = gradient if held is None else gradient + held

    def settle_gradients(self, factor: float) -> None:
        self.collect_gradients()
        if self._accumulated:
            for name, total in self._accumulated.items():
                parameter = self.named[name]
                if parameter._grad is not None:  # A hook may have frozen it meanwhile.
                    gradient = parameter._grad[0]
                    (total + gradient if name in self._with_gradient else total).copyto(gradient)
                    parameter._data[0]._fresh_grad = True
            self._accumulated = {}
            self.collect_gradients()
        if factor != 1:
            for gradient in classic(self._gradients()):
                nd._internal._mul_scalar(gradient, scalar=flush_subnormal(factor), out=gradient)

    def read(
        self, scalars: Sequence[Array], watched: Mapping[str, Array], clipping: bool
    ) -> Reading:
        gradients = [dense(gradient) for gradient in self._gradients()]
        exact = len(gradients) if clipping else 0
        arrays = [*gradients, *watched.values()]
        values, squares = _squared_norms(scalars, arrays, exact, self._host_views)
        norm = math.sqrt(sum(squares[: len(gradients)]))
        return Reading.from_norms(values, norm, squares, self._with_gradient, watched)

    def clip_by_value(self, limit: float) -> None:
        for gradient in classic(self._gradients()):
            nd.clip(gradient, -limit, limit, out=gradient)

    def zero_gradients(self) -> None:
        self._accumulated = {}
        self._forget_backward()

    def _forget_backward(self) -> None:
        for parameter in self.named.values():
            if parameter._grad is not None:
                parameter._data[0]._fresh_grad = False
                if parameter._grad_req == "add":  # With "write", backward overwrites them.
                    for gradient in classic(parameter._grad):  # `zero_grad` fails in NumPy mode.
                        nd.zeros_like(gradient, out=gradient)
        self._with_gradient = {}

    def state_names(self) -> set[str]:
        return set(self.named)


def _squared_norms(
    scalars: Sequence[Array], arrays: Sequence[Array], num_exact: int, host_views: HostViews
) -> tuple[list[float], list[float]]:
    """Return the values of `scalars`, and each array's sum of squares.

    On a CPU NumPy sums in place, and the first `num_exact` arrays in float64. `multi_sum_sq` would
    be slower there, and 0.2% off at two million elements.
    """
    squares = [0.0] * len(arrays)
    by_type: dict[object, list[int]] = {}
    views = host_views.of(arrays)
    # What is ready first is read first, while backward still runs: losses, then weights.
    values = _to_floats(scalars) if views and views[-1].is_viewable else None
    for index in reversed(range(len(arrays))):
        if (flat := views[index].wait_and_view()) is None:
            by_type.setdefault(arrays[index].dtype, []).append(index)
        else:
            squares[index] = _sum_of_squares(flat, index < num_exact)
    if values is not None and not by_type:
        return values, squares
    sums = [
        nd.multi_sum_sq(*(classic(arrays[index]) for index in indices), num_arrays=len(indices))
        for indices in by_type.values()
    ]
    numbers = _to_floats([*scalars, *sums])
    queued = [index for indices in by_type.values() for index in indices]
    for index, square in zip(queued, numbers[len(scalars) :], strict=True):
        squares[index] = square
    return numbers[: len(scalars)], squares


def _sum_of_squares(flat: NDArray[Any], is_exact: bool) -> float:
    # Not `dot`, whose BLAS threads would then spin beside MXNet's.
    if is_exact or flat.itemsize < 4:
        return float(np.einsum("i,i", flat, flat, dtype=np.float64))
    return float(np.einsum("i,i", flat, flat))


def _to_floats(vectors: Sequence[Array]) -> list[float]:
    if not vectors:
        return []
    vectors = [classic(each).reshape(-1) if is_numpy(each) else each for each in vectors]
    if vectors[0].ndim > 1:  # The ranks' rows.
        vectors[0] = vectors[0].reshape(-1)
    if len(vectors) > 1 and len({vector.dtype for vector in vectors}) > 1:
        vectors = [vector.astype("float64", copy=False) for vector in vectors]
    joined = vectors[0] if len(vectors) == 1 else nd.concat(*vectors, dim=0)
    values: list[float] = joined.asnumpy().tolist()
    return values
