"""NDArrays, contexts and random numbers."""

import gc
import itertools
import math
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import mxnet as mx
import numpy as np
from ml_dtypes import bfloat16
from mxnet import nd
from numpy.typing import NDArray

from neutral_train.backend.contracts import Array, Arrays, Device
from neutral_train.backend.helpers import map_leaves, parse_device
from neutral_train.errors import UsageError
from neutral_train_mxnet import lazy_seed
from neutral_train_mxnet.host_views import BFLOAT16, DENSE_TYPES, host_view, is_on_host
from neutral_train_mxnet.loss_terms import is_further_term
from neutral_train_mxnet.multi_tensor import SGDUpdate, apply_sgd
from neutral_train_mxnet.numpy_mode import classic, in_users_mode, is_numpy, on_classic_views
from neutral_train_mxnet.rng_thread import with_own_rng

# Integer types that MXNet lacks, and the narrowest that holds each.
_WIDER = {"int16": np.int32, "uint16": np.int32, "uint32": np.int64, "uint64": np.int64}


@on_classic_views
def _in_float32(array: Array) -> Array:
    is_low = array.dtype == BFLOAT16
    return nd.amp_cast(array, dtype="float32") if is_low else array.astype("float32")


_copy = on_classic_views(lambda array: array.copy())  # `mx.np` cannot copy bfloat16.


def widen(array: Array) -> Array:
    """Return `array` in float32, unless it is in float64."""
    return array if array.dtype in (np.float32, np.float64) else _in_float32(array)


def overwrite(target: Array, source: Array) -> None:
    """Evaluation leaves the kernel of a Conv1D or Conv3D in a layout that `copyto` refuses."""
    if target.ndim in (3, 5) and target.dtype == np.float32 and target.stype == "default":
        with mx.autograd.pause():
            mx.nd.swapaxes(classic(source).as_in_context(target.ctx), 0, 0, out=classic(target))
    else:
        source.copyto(target)


def dense(array: Array) -> Array:
    return array.tostype("default") if isinstance(array, nd.sparse.BaseSparseNDArray) else array


def from_numpy(values: NDArray[Any], device: Device, dtype: Any = None) -> Array:
    # `nd.array` would turn everything into float32 unless told otherwise.
    dtype = dtype or _WIDER.get(values.dtype.name, values.dtype)
    shape = values.shape if mx.is_np_shape() else values.shape or (1,)
    if np.dtype(dtype) in (BFLOAT16, bfloat16):  # MXNet's type for it is a record of the bits.
        values, dtype = np.ascontiguousarray(values, bfloat16).view(BFLOAT16), BFLOAT16
    values = np.ascontiguousarray(values, dtype).reshape(shape)
    array = nd.empty(values.shape, device, values.dtype)
    if values.size:
        array._sync_copyfrom(values)
    return in_users_mode(array)


def as_ndarrays(tree: Any, device: Device, dtype: Any = None) -> Any:
    """Copy the NumPy arrays in `tree` to `device`. An optimizer's state is always classic."""
    return map_leaves(
        lambda x: classic(from_numpy(x, device, dtype)) if isinstance(x, np.ndarray) else x, tree
    )


class MXNetArrays(Arrays):
    can_read_random_state = False
    has_bfloat16 = True

    widen = staticmethod(widen)
    from_numpy = staticmethod(from_numpy)
    is_further_term = staticmethod(is_further_term)
    seed_host = staticmethod(lazy_seed.set_waiting)
    seed_next_draw = staticmethod(lazy_seed.set_waiting)
    with_own_rng = staticmethod(with_own_rng)

    def __init__(self) -> None:
        self._peak_memory: dict[Device, int] = {}

    def is_array(self, value: object) -> bool:
        return isinstance(value, nd.NDArray)

    def resolve_device(self, device: object) -> Device:
        if isinstance(device, mx.Context):
            if device.device_type != "gpu":
                return device
            device = f"gpu:{device.device_id}"
        is_gpu, index = parse_device(device, mx.context.num_gpus())
        return (mx.gpu if is_gpu else mx.cpu)(index or 0)

    def device_of(self, array: Array) -> Device:
        return array.ctx

    def move(self, array: Array, device: Device) -> Array:
        moved = array if array.ctx == device else array.copyto(device)
        # MXNet's iterators give classic arrays in NumPy mode too, which has no sparse ones.
        return in_users_mode(moved) if type(moved) is nd.NDArray else moved

    def to_numpy(self, array: Array) -> NDArray[Any]:
        values: NDArray[Any] = (widen(array) if array.dtype == BFLOAT16 else array).asnumpy()
        return values

    def to_numpy_briefly(self, array: Array) -> NDArray[Any]:
        is_viewable = is_on_host(array) and array.stype == "default"
        values: NDArray[Any] = host_view(array) if is_viewable else array.asnumpy()
        return values.view(bfloat16) if array.dtype == BFLOAT16 else values

    def mean(self, array: Array) -> Array:
        array = widen(array)
        return array if array.shape == (() if is_numpy(array) else (1,)) else array.mean()

    def is_float(self, array: Array) -> bool:
        return bool(np.dtype(array.dtype).kind == "f" or array.dtype == BFLOAT16)

    def copy(self, array: Array) -> Array:
        with mx.autograd.pause():
            return _copy(array)

    def assign(self, targets: Sequence[Array], sources: Sequence[Array]) -> None:
        with mx.autograd.pause():
            for target, source in zip(map(classic, targets), map(classic, sources), strict=True):
                overwrite(target, source.astype(target.dtype, copy=False))

    def move_towards(self, targets: Sequence[Array], sources: Sequence[Array], by: float) -> None:
        pairs = zip(map(classic, targets), map(classic, sources), strict=True)
        apply_sgd(
            [SGDUpdate(t, source.astype(t.dtype, copy=False), -by, -1.0) for t, source in pairs]
        )

    def unpack_batch(self, batch: Any) -> tuple[Any, ...] | None:
        if not isinstance(batch, mx.io.DataBatch):
            return None
        inputs, targets = (  # The padding repeats other samples.
            [array[: -batch.pad] if batch.pad else array for array in arrays or ()]
            for arrays in (batch.data, batch.label)
        )
        return (inputs[0] if len(inputs) == 1 else inputs, *targets)

    def array_of(self, parameter: Any) -> Array:
        if not isinstance(parameter, mx.gluon.Parameter):
            return parameter
        if parameter._data is None:
            raise UsageError(
                f"{parameter.name} has no array yet. Initialise the net and call it once."
            )
        return parameter._data[0]

    def no_gradients(self) -> AbstractContextManager[object]:
        scope: AbstractContextManager[object] = mx.autograd.pause()
        return scope

    def seed(self, seed: int) -> None:
        mx.random.seed(seed % 2**32)

    def draw_seed(self) -> int:
        return int(host_view(nd.random.randint(0, 2**31 - 1, ctx=mx.cpu()))[0])

    def random_state(self) -> dict[str, int | None]:
        return {"waiting_seed": lazy_seed.waiting()}

    def set_random_state(self, state: dict[str, int | None]) -> None:
        lazy_seed.set_waiting(state["waiting_seed"])

    def use_deterministic_kernels(self) -> None:
        os.environ["MXNET_ENFORCE_DETERMINISM"] = "1"
        os.environ["MXNET_CUDNN_AUTOTUNE_DEFAULT"] = "0"

    def synchronize(self) -> None:
        nd.waitall()

    def is_out_of_memory(self, error: BaseException) -> bool:
        signs = (
            "Failed to allocate",
            "out of memory",
            "larger than 2^31 elements",
            "_ALLOC_FAILED",
        )
        return isinstance(error, mx.MXNetError) and any(sign in str(error) for sign in signs)

    def release_memory(self) -> None:
        with suppress(mx.MXNetError):  # Work queued behind the failure fails in the same way.
            nd.waitall()
        for index in range(mx.context.num_gpus()):
            mx.gpu(index).empty_cache()

    def memory_in_use(self) -> dict[str, tuple[int, int | None]]:
        # MXNet keeps no count, and its arrays cannot be listed: only those that Python holds.
        holders = gc.get_objects()
        found = itertools.chain(holders, gc.get_referents(*holders))
        arrays = {id(each): each for each in found if type(each) in DENSE_TYPES}
        allocated = Counter({mx.cpu(): 0})
        for array in arrays.values():
            allocated[array.ctx] += math.prod(array.shape) * np.dtype(array.dtype).itemsize
        in_use: dict[str, tuple[int, int | None]] = {}
        for device, size in allocated.items():
            is_gpu = device.device_type == "gpu"
            free, total = mx.context.gpu_memory_info(device.device_id) if is_gpu else (0, 0)
            in_use[str(device)] = (size, total - free if is_gpu else None)
        return in_use

    def peak_memory(self, device: Device) -> int | None:
        if device.device_type != "gpu":
            return None
        # MXNet keeps no peak, so this is the most that the device was seen to hold.
        free, total = mx.context.gpu_memory_info(device.device_id)
        self._peak_memory[device] = max(self._peak_memory.get(device, 0), total - free)
        return self._peak_memory[device]
