"""The scope of a forward pass, and mixed precision.

`mxnet.contrib.amp.init` changes every model in the process, for good. Here the convolution and
dense operators are wrapped once, and cast only inside a Trainer's own scope.
"""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from mxnet import autograd, gluon, nd, sym

from neutral_train._checks import BadArgument
from neutral_train.backend.contracts import Model, Precision
from neutral_train_mxnet._blocks import walk
from neutral_train_mxnet._host_views import BFLOAT16

_log = logging.getLogger("neutral_train")

_OPERATORS = ("Convolution", "Deconvolution", "FullyConnected")
_ARRAY_ARGUMENTS = ("data", "weight", "bias")


class Casts(NamedTuple):
    low_type: str
    emulated: bool  # Round to the low type but compute in float32, for lack of a kernel.


_casts: ContextVar[Casts | None] = ContextVar("casts", default=None)


def current_casts() -> Casts | None:
    return _casts.get()


class MXNetPrecision(Precision):
    def __init__(self, model: Model, low_type: str | None) -> None:
        if low_type is None:
            return
        on_gpu = model.device.device_type == "gpu"
        if low_type == "auto":
            low_type = "float16" if on_gpu else "bfloat16"
        if on_gpu and low_type == "bfloat16":
            raise BadArgument("MXNet has no bfloat16 on a GPU: use 'float16'.", "amp_dtype")
        if not on_gpu:
            self.notice = (
                f"MXNet has no {low_type} kernels for the CPU, so mixed precision is emulated by "
                "rounding. The numbers behave as they would, but it is not faster."
            )
        if any(isinstance(block, gluon.SymbolBlock) for _, block in walk(model.native)):
            _log.warning("An imported graph (SymbolBlock) is fixed, so it stays in float32.")
        self.low_type = low_type
        self._casts = Casts(low_type, emulated=not on_gpu)
        _wrap_operators()

    def training_scope(self) -> AbstractContextManager[object]:
        scope: AbstractContextManager[object] = autograd.record()
        return scope

    @contextmanager
    def low_precision_scope(self) -> Iterator[None]:
        token = _casts.set(self._casts)
        try:
            yield
        finally:
            _casts.reset(token)


@functools.cache
def _wrap_operators() -> None:
    for namespace in (nd, sym):
        for name in _OPERATORS:
            setattr(namespace, name, _with_casts(namespace, name))


def _with_casts(namespace: Any, name: str) -> Callable[..., Any]:
    operator = getattr(namespace, name)

    @functools.wraps(operator)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        casts = _casts.get()
        if casts is None:
            return operator(*args, **kwargs)
        low = BFLOAT16 if casts.low_type == "bfloat16" else casts.low_type
        # The CPU's float32 deconvolution crashes in backward if its weight is computed, as a
        # rounded one is. The float64 kernel is another, and does not.
        in_float64 = casts.emulated and name == "Deconvolution"

        def rounded(value: Any) -> Any:
            return namespace.amp_cast(namespace.amp_cast(value, dtype=low), dtype="float32")

        def operand(value: Any) -> Any:
            if not isinstance(value, (nd.NDArray, sym.Symbol)):
                return value
            if not casts.emulated:
                return namespace.amp_cast(value, dtype=low)
            return namespace.cast(rounded(value), "float64") if in_float64 else rounded(value)

        kwargs.update({key: operand(kwargs[key]) for key in _ARRAY_ARGUMENTS if key in kwargs})
        output = operator(*map(operand, args), **kwargs)
        # Everything between these operators stays in float32.
        if not casts.emulated:
            return namespace.amp_cast(output, dtype="float32")
        return rounded(namespace.cast(output, "float32") if in_float64 else output)

    return wrapped
