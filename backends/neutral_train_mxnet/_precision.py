"""The scope of a forward pass."""

from contextlib import AbstractContextManager

from mxnet import autograd

from neutral_train.backend.contracts import Precision


class MXNetPrecision(Precision):
    def training_scope(self) -> AbstractContextManager[object]:
        scope: AbstractContextManager[object] = autograd.record()
        return scope
