"""Averages Gluon's gradients over the ranks, in flat buckets."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from mxnet import autograd, nd

from neutral_train.backend.contracts import Array, Communicator, GradSync, Model, Optimizer
from neutral_train.backend.helpers import attribute, in_buckets
from neutral_train_mxnet.arrays import dense
from neutral_train_mxnet.blocks import distinct_parameters, has_fresh_gradient
from neutral_train_mxnet.host_views import host_view, is_on_host
from neutral_train_mxnet.numpy_mode import classic
from neutral_train_mxnet.optimizer import MXNetOptimizer
from neutral_train_mxnet.statistics import is_statistic

_AVERAGING = "averaging the gradients"


def _size(array: Array) -> int:
    return math.prod(array.shape)  # A sparse array has no `size`.


def _with_an_axis(array: Array) -> Array:
    return classic(array) if array.ndim else classic(array).reshape(1)


class _Bucket:
    """One flat array, with a view for each array that it stands for."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        ends = list(accumulate(map(_size, arrays)))
        dtype = np.promote_types(arrays[0].dtype, np.float32)  # A float16 sum could overflow.
        self.flat = nd.zeros(ends[-1], arrays[0].ctx, dtype)
        self.views = [
            self.flat[end - _size(array) : end].reshape(array.shape or 1)
            for array, end in zip(arrays, ends, strict=True)
        ]

    def fill(self, arrays: Sequence[Array | None]) -> None:
        for view, array in zip(self.views, arrays, strict=True):
            if array is None:
                view[:] = 0
            else:
                dense(_with_an_axis(array)).astype(view.dtype, copy=False).copyto(view)

    def empty_into(self, arrays: Sequence[Array]) -> None:
        for view, array in zip(self.views, arrays, strict=True):
            view.astype(array.dtype, copy=False).copyto(_with_an_axis(array))

    @contextmanager
    def on_host(self) -> Iterator[Any]:
        if is_on_host(self.flat):
            yield host_view(self.flat, writable=True)
        else:
            yield (values := self.flat.asnumpy())
            self.flat[:] = values


class MXNetGradSync(GradSync):
    def __init__(
        self, model: Model, optimizers: Sequence[MXNetOptimizer], ranks: Communicator
    ) -> None:
        self._model, self._optimizers, self._ranks = model, optimizers, ranks
        self.start()

    def start(self) -> None:
        named = distinct_parameters(self._model.native)
        self._statistics = {name: p for name, p in named.items() if is_statistic(name)}
        held = (p for optimizer in self._optimizers for p in optimizer.parameters())
        distinct = dict.fromkeys([*named.values(), *held])
        self._parameters = {str(number): p for number, p in enumerate(distinct)}
        self._layouts: dict[str, tuple[list[str], list[tuple[_Bucket, list[str]]]]] = {}

    def _buckets(self, use: str, arrays: dict[str, Array]) -> list[tuple[_Bucket, list[str]]]:
        if use not in self._layouts or self._layouts[use][0] != list(arrays):
            groups = in_buckets((name, a.dtype, _size(a)) for name, a in arrays.items())
            buckets = [(_Bucket([arrays[name] for name in names]), names) for names in groups]
            self._layouts[use] = (list(arrays), buckets)
        return self._layouts[use][1]

    def average(self, weight: float = 1.0, without: Sequence[Optimizer] = ()) -> None:
        left_out = {p for optimizer in without for p in optimizer.parameters()}
        own = [has_fresh_gradient(p) and p not in left_out for p in self._parameters.values()]
        nd.waitall()  # A failure in backward must surface before the others wait in a sum.
        masks = self._ranks.exchange(np.packbits(own).tobytes(), _AVERAGING)
        anywhere = np.unpackbits(np.bitwise_or.reduce([np.frombuffer(m, np.uint8) for m in masks]))
        is_fresh = dict(zip(self._parameters, own, strict=True))
        gradients = {
            name: parameter.grad()
            for (name, parameter), reached in zip(self._parameters.items(), anywhere, strict=False)
            if reached
        }
        with autograd.pause():
            for bucket, names in self._buckets(f"gradients {[*map(id, without)]}", gradients):
                bucket.fill([gradients[name] if is_fresh[name] else None for name in names])
                if weight != 1:
                    bucket.flat *= weight
                self._sum(bucket)
                bucket.flat /= self._ranks.world_size
                bucket.empty_into([gradients[name] for name in names])
        for name in gradients:
            self._parameters[name]._data[0]._fresh_grad = True
        for optimizer in self._optimizers:
            optimizer.collect_gradients()

    def _sum(self, bucket: _Bucket) -> None:
        on_gpu = bucket.flat.ctx.device_type == "gpu"
        if self._ranks.takes_gpu_dlpack if on_gpu else self._ranks.takes_dlpack:
            self._ranks.sum(bucket.flat.to_dlpack_for_write(), _AVERAGING)
        else:
            with bucket.on_host() as values:
                self._ranks.sum(values, _AVERAGING)

    def share_statistics(self) -> None:
        arrays = {name: p._data[0] for name, p in self._statistics.items() if p._data is not None}
        for bucket, names in self._buckets("statistics", arrays):
            members = [arrays[name] for name in names]
            if self._ranks.rank == 0:
                bucket.fill(members)
            with bucket.on_host() as values:
                self._ranks.broadcast(values, 0, "sharing the running statistics")
            if self._ranks.rank:
                bucket.empty_into(members)

    @contextmanager
    def before_each_step(self, callback: Callable[[], None]) -> Iterator[None]:
        def after_callback(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            callback()
            return step(*args, **kwargs)

        with ExitStack() as patches:
            for native in (optimizer.native for optimizer in self._optimizers):
                patches.enter_context(
                    attribute(native, "step", partial(after_callback, native.step))
                )
            yield
