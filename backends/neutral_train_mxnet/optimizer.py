"""Gradients. The two subclasses add the update: MXNet's own rules, or PyTorch's."""

import math
from collections.abc import Mapping, Sequence

from mxnet import nd
from mxnet.base import MXNetError

from neutral_train.backend.contracts import Array, Optimizer, Reading
from neutral_train.errors import UsageError
from neutral_train_mxnet.arrays import dense
from neutral_train_mxnet.blocks import Parameter
from neutral_train_mxnet.host_views import HostViews
from neutral_train_mxnet.multi_tensor import flush_subnormal
from neutral_train_mxnet.norms import read_squared_norms, to_floats

_SIGNS_OF_NO_GRADIENT = ("not in a computational graph", "no inputs in computation graph")


def has_no_gradient(error: MXNetError) -> bool:
    return any(sign in str(error) for sign in _SIGNS_OF_NO_GRADIENT)


class MXNetOptimizer(Optimizer):
    def __init__(self, parameters: dict[str, Parameter]) -> None:
        self._parameters = parameters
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
            loss.backward(None if factor == 1 else nd.full((1,), factor, loss.context, loss.dtype))
        except MXNetError as error:
            if not has_no_gradient(error):
                raise
            raise UsageError(
                "The loss does not depend on any trainable parameter. Look for detach(), "
                "asnumpy(), autograd.pause() or a model that is frozen throughout."
            ) from None
        self.collect_gradients()

    def collect_gradients(self) -> None:
        self._with_gradient = {
            name: parameter
            for name, parameter in self._parameters.items()
            if parameter._grad is not None and parameter._data[0]._fresh_grad
        }

    def hold_gradients(self, scalars: Sequence[Array]) -> list[float]:
        # Not grad_req="add": that would change the user's parameters, and not every operator's
        # backward honours it.
        for name, parameter in self._with_gradient.items():
            gradient = parameter._grad[0]
            self._accumulated[name] = (
                self._accumulated[name] + gradient if name in self._accumulated else gradient.copy()
            )
        self._forget_backward()
        values = to_floats(scalars)
        for (
            accumulated
        ) in self._accumulated.values():  # Or backward's work would pile up in the queue.
            accumulated.wait_to_read()
        return values

    def settle_gradients(self, factor: float) -> None:
        if self._accumulated:
            for name, accumulated in self._accumulated.items():
                parameter = self._parameters[name]
                if parameter._grad is not None:  # A hook may have frozen it meanwhile.
                    gradient = parameter._grad[0]
                    (accumulated + gradient if name in self._with_gradient else accumulated).copyto(
                        gradient
                    )
                    parameter._data[0]._fresh_grad = True
            self._accumulated = {}
            self.collect_gradients()
        if factor != 1:
            for gradient in self._gradients():
                nd._internal._mul_scalar(gradient, scalar=flush_subnormal(factor), out=gradient)

    def read(
        self, scalars: Sequence[Array], watched: Mapping[str, Array], clipping: bool
    ) -> Reading:
        gradients = [dense(gradient) for gradient in self._gradients()]
        exact = len(gradients) if clipping else 0
        arrays = [*gradients, *watched.values()]
        values, squares = read_squared_norms(scalars, arrays, exact, self._host_views)
        norm = math.sqrt(sum(squares[: len(gradients)]))
        return Reading.from_norms(values, norm, squares, self._with_gradient, watched)

    def clip_by_value(self, limit: float) -> None:
        for gradient in self._gradients():
            nd.clip(gradient, -limit, limit, out=gradient)

    def zero_gradients(self) -> None:
        self._accumulated = {}
        self._forget_backward()

    def _forget_backward(self) -> None:
        for parameter in self._parameters.values():
            if parameter._grad is not None:
                parameter._data[0]._fresh_grad = False
                if parameter._grad_req == "add":  # With "write", backward overwrites them.
                    parameter.zero_grad()
        self._with_gradient = {}

    def state_names(self) -> set[str]:
        return set(self._parameters)
