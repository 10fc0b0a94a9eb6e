"""Averages Gluon's gradients over the ranks, in flat buckets."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from mxnet import autograd, nd
from numpy.typing import NDArray

from neutral_train.backend.contracts import Array, Communicator, GradSync, Model, Optimizer
from neutral_train.backend.helpers import attribute, in_buckets
from neutral_train.errors import UsageError
from neutral_train_mxnet.arrays import dense, from_numpy, overwrite
from neutral_train_mxnet.blocks import Parameter, distinct_parameters, has_fresh_gradient
from neutral_train_mxnet.host_views import host_view, is_on_host
from neutral_train_mxnet.multi_tensor import flush_subnormal
from neutral_train_mxnet.numpy_mode import classic
from neutral_train_mxnet.optimizer import MXNetOptimizer
from neutral_train_mxnet.statistics import is_statistic

_AVERAGING = "averaging the gradients"


def _size(array: Array) -> int:
    return math.prod(array.shape)  # A sparse array has no `size`.


def _with_an_axis(array: Array) -> Array:
    return classic(array) if array.ndim else classic(array).reshape(1)


class _Bucket:
    """One flat array, with a view for each array that it stands for, and then a tail."""

    def __init__(self, arrays: Sequence[Array], tail_size: int = 0) -> None:
        ends = list(accumulate(map(_size, arrays)))
        dtype = np.promote_types(arrays[0].dtype, np.float32)  # A float16 sum could overflow.
        self.flat = nd.zeros(ends[-1] + tail_size, arrays[0].ctx, dtype)
        self.views = [
            self.flat[end - _size(array) : end].reshape(array.shape or 1)
            for array, end in zip(arrays, ends, strict=True)
        ]
        self.tail = self.flat[ends[-1] :] if tail_size else None

    def fill(self, arrays: Sequence[Array | None]) -> None:
        for view, array in zip(self.views, arrays, strict=True):
            if array is None:
                view[:] = 0
            else:
                dense(_with_an_axis(array)).astype(view.dtype, copy=False).copyto(view)

    def empty_into(self, arrays: Sequence[Array]) -> None:
        for view, array in zip(self.views, arrays, strict=True):
            overwrite(_with_an_axis(array), view.astype(array.dtype, copy=False))

    @contextmanager
    def on_host(self) -> Iterator[Any]:
        if is_on_host(self.flat):
            yield host_view(self.flat, writable=True)
        else:
            yield (values := self.flat.asnumpy())
            self.flat[:] = values


class MXNetGradSync(GradSync):
    carries_losses = True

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
        self._layouts: dict[str, tuple[Any, list[tuple[_Bucket, list[str]]]]] = {}
        self._agreed: list[str] = []

    def _buckets(
        self, use: str, arrays: dict[str, Array], tail_size: int = 0
    ) -> list[tuple[_Bucket, list[str]]]:
        if use not in self._layouts or self._layouts[use][0] != (list(arrays), tail_size):
            groups = in_buckets((name, a.dtype, _size(a)) for name, a in arrays.items())
            buckets = [
                (
                    _Bucket([arrays[name] for name in names], tail_size * (names is groups[-1])),
                    names,
                )
                for names in groups
            ]
            self._layouts[use] = ((list(arrays), tail_size), buckets)
        return self._layouts[use][1]

    def _trainable(self) -> dict[str, Parameter]:
        return {name: p for name, p in self._parameters.items() if p._grad is not None}

    def before_meeting(self) -> None:
        nd.waitall()  # A failure in queued work must surface before the others wait in a sum.
        if (names := list(self._trainable())) != self._agreed:
            theirs = self._ranks.exchange_json(names, "comparing the parameters")
            if any(each != names for each in theirs):
                raise UsageError("The ranks train different parameters. Freeze the same on each.")
            self._agreed = names

    def average(self, weight: float = 1.0, without: Sequence[Optimizer] = ()) -> None:
        self.before_meeting()
        self._ranks.exchange_json(None, _AVERAGING)
        self._average(weight, without, np.empty(0, np.uint8))

    def average_with_losses(self, weight: float, losses: Sequence[Array]) -> Array:
        ranks, statistics = self._ranks, list(self._statistic_arrays().values())
        rows = np.zeros((ranks.world_size, len(losses)))
        rows[ranks.rank] = [x if isinstance(x, float) else x.asnumpy().item() for x in losses]
        own = [np.zeros(a.shape, a.dtype) if ranks.rank else a.asnumpy() for a in statistics]
        parts = [each.reshape(-1).view(np.uint8) for each in (rows, *own)]
        received = self._average(weight, (), np.concatenate(parts))
        for part, end in zip(parts, accumulate(map(len, parts)), strict=True):
            part[:] = received[end - len(part) : end]
        for array, values in zip(statistics, own, strict=True) if ranks.rank else ():
            array._sync_copyfrom(values)
        return from_numpy(rows, self._model.device)

    def _average(
        self, weight: float, without: Sequence[Optimizer], extra: NDArray[np.uint8]
    ) -> NDArray[np.uint8]:
        """Each byte of `extra` is 0 on all ranks but one. Their sum is returned."""
        left_out = {p for optimizer in without for p in optimizer.parameters()}
        parameters = {name: p for name, p in self._trainable().items() if p not in left_out}
        gradients = {name: p._grad[0] for name, p in parameters.items()}
        is_fresh = {name: has_fresh_gradient(p) for name, p in parameters.items()}
        tail = np.concatenate([list(is_fresh.values()), extra], dtype=np.float32)
        buckets = self._buckets(f"gradients {[*map(id, without)]}", gradients, len(tail))
        with autograd.pause():
            for bucket, names in buckets:
                bucket.fill([gradients[name] if is_fresh[name] else None for name in names])
                bucket.flat *= flush_subnormal(weight / self._ranks.world_size)
                if bucket.tail is not None:
                    bucket.tail._sync_copyfrom(tail)
                self._sum(bucket)
                if bucket.tail is not None:
                    tail = bucket.tail.asnumpy()
                bucket.empty_into([gradients[name] for name in names])
        for parameter, is_reached in zip(parameters.values(), tail, strict=False):
            parameter._data[0]._fresh_grad = bool(is_reached)
        for optimizer in self._optimizers:
            optimizer.collect_gradients()
        return tail[len(parameters) :].astype(np.uint8)

    def _sum(self, bucket: _Bucket) -> None:
        on_gpu = bucket.flat.ctx.device_type == "gpu"
        if self._ranks.takes_gpu_dlpack if on_gpu else self._ranks.takes_dlpack:
            self._ranks.sum(bucket.flat.to_dlpack_for_write(), _AVERAGING)
        else:
            with bucket.on_host() as values:
                self._ranks.sum(values, _AVERAGING)

    def _statistic_arrays(self) -> dict[str, Array]:
        return {name: p._data[0] for name, p in self._statistics.items() if p._data is not None}

    def share_statistics(self) -> None:
        arrays = self._statistic_arrays()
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
