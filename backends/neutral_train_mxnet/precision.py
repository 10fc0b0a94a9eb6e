"""The scope of a forward pass, and mixed precision.

`mxnet.contrib.amp.init` changes every model in the process, for good. Here operators are cast only
inside a Trainer's own scope.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from mxnet import autograd

from neutral_train.backend.contracts import Model, Precision
from neutral_train.backend.helpers import BadArgument
from neutral_train_mxnet.substitution import Casts, casting, substituting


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
        self.low_type = low_type
        self._casts = Casts(low_type, emulated=not on_gpu)

    @contextmanager
    def training_scope(self) -> Iterator[None]:
        with substituting(), autograd.record():
            yield

    def low_precision_scope(self) -> AbstractContextManager[object]:
        return casting(self._casts)
