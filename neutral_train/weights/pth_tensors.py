"""Works out a tensor's values from the arguments that PyTorch would rebuild it with."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from neutral_train.weights.dtypes import UnreadableArray, decode, stored_as

_STORAGE_TYPES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
    "ComplexFloatStorage": "complex64",
    "ComplexDoubleStorage": "complex128",
    "QInt8Storage": "int8",
    "QUInt8Storage": "uint8",
    "QInt32Storage": "int32",
    "UntypedStorage": "uint8",
}


@dataclass
class LazyStorage:
    kind: str  # The name of its class.
    content: Callable[[], bytes]
    is_big_endian: bool = False

    @property
    def dtype(self) -> str:
        return _STORAGE_TYPES.get(self.kind, self.kind.removesuffix("Storage").lower())

    @property
    def itemsize(self) -> int:
        """The types that cannot be read are all packed into single bytes."""
        return stored_as(_STORAGE_TYPES.get(self.kind, "uint8")).itemsize

    def part(self, offset: int, count: int) -> "LazyStorage":
        start, stop = offset * self.itemsize, (offset + count) * self.itemsize
        return LazyStorage(self.kind, lambda: self.content()[start:stop])


class LazyTensor:
    """Keeps what the file says of a tensor. It is read only if wanted: optimizer state is large."""

    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any) -> "LazyTensor":  # Pickle may skip __init__.
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    @property
    def is_numpy(self) -> bool:
        return type(self).__name__ in ("_reconstruct", "_frombuffer")

    def read(self) -> NDArray[Any]:
        maker = type(self).__name__
        if maker not in _READERS:
            raise UnreadableArray(_UNREADABLE.get(maker, f"is made by {maker}, {_SAVE_IT_PLAIN}"))
        # An old Parameter, like a NumPy array, is made empty and then given its state.
        is_in_state = maker == "_reconstruct" or not self.arguments
        return _READERS[maker](*(self.state if is_in_state else self.arguments))


def is_tensor(module: str, name: str) -> bool:
    """Whether this class or function makes a tensor, be it one that cannot be read."""
    if module.partition(".")[0] in ("torch", "numpy") and name in {*_READERS, *_UNREADABLE}:
        return True
    is_a_kind = name.endswith("Tensor") and not name.endswith("ToTensor")  # That is a transform.
    return is_a_kind or (module.startswith("torch") and name.startswith("_rebuild"))


def _strided(
    storage: LazyStorage,
    offset: int,
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: str | None = None,
    flags: Mapping[str, bool] | None = None,
) -> NDArray[Any]:
    dtype = dtype or storage.dtype
    stored = stored_as(dtype, storage.is_big_endian)
    content, size = storage.content(), stored.itemsize
    if math.prod(shape) == 0:
        return decode(np.empty(shape, stored), dtype)
    last = offset + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    if min(offset, *shape, *strides, 0) < 0 or last >= len(content) // size:
        raise ValueError("a tensor lies outside its storage")
    steps = [stride * size for stride in strides]
    values = decode(np.ndarray(shape, stored, content, offset * size, steps), dtype)
    for flag in flags or ():  # A lazy view holds the values from before its operation.
        if flag not in _LAZY_VIEWS:
            raise UnreadableArray(f"has the flag {flag!r}, {_SAVE_IT_PLAIN}")
        values = np.asarray(_LAZY_VIEWS[flag](values))
    return values


def _dense_v2(*arguments: Any) -> NDArray[Any]:
    storage, offset, shape, strides, _, _, *flags = arguments
    return _strided(storage, offset, shape, strides, None, *flags)


def _dense_v3(*arguments: Any) -> NDArray[Any]:
    storage, offset, shape, strides, _, _, dtype, *flags = arguments
    return _strided(storage, offset, shape, strides, dtype.__name__, *flags)


def _quantized(*arguments: Any) -> NDArray[Any]:
    storage, offset, shape, strides, (_, scale, zero, *axis), *_ = arguments
    steps = _strided(storage, offset, shape, strides)
    if axis:  # Each channel has its own.
        along = [-1 if n == axis[0] else 1 for n in range(len(shape))]
        scale, zero = (
            np.reshape(each.read() if isinstance(each, LazyTensor) else each, along)
            for each in (scale, zero)
        )
    return np.asarray((steps.astype(np.float64) - zero) * np.float32(scale), np.float32)


def _sparse(layout: Any, parts: Sequence[Any]) -> NDArray[Any]:
    name = layout.arguments[0]
    if name == "torch.sparse_coo":
        indices, values, shape = parts[0].read(), parts[1].read(), parts[2].arguments[0]
    elif name in ("torch.sparse_csr", "torch.sparse_csc") and parts[0].read().ndim == 1:
        starts, minor, values = (part.read() for part in parts[:3])
        major, shape = np.repeat(np.arange(len(starts) - 1), np.diff(starts)), parts[3].arguments[0]
        indices = (major, minor) if name == "torch.sparse_csr" else (minor, major)
    else:
        raise UnreadableArray(f"is sparse in blocks or batches ({name}). Save it after to_dense().")
    dense = np.zeros((1, *shape), values.dtype)  # The extra axis serves where no axis is sparse.
    np.add.at(dense, (np.zeros(len(values), int), *indices), values)  # Repeated indices add up.
    return dense.reshape(shape)


def _numpy_array(_: int, shape: Any, dtype: Any, is_fortran: bool, content: Any) -> NDArray[Any]:
    if not isinstance(content, (bytes, bytearray, str)):  # Python 2's bytes arrive as text.
        raise UnreadableArray(f"is an array of objects, {_SAVE_IT_PLAIN}")
    raw = content.encode("latin1") if isinstance(content, str) else content
    stored = np.dtype(dtype.arguments[0]).newbyteorder(dtype.state[1])
    values = np.frombuffer(raw, stored).reshape(shape, order="F" if is_fortran else "C")
    return decode(values, stored.name)


def _numpy_buffer(content: Any, dtype: Any, shape: Any, order: str) -> NDArray[Any]:
    return _numpy_array(1, shape, dtype, order == "F", content)


def _wrapped(tensor: LazyTensor, *_: object) -> NDArray[Any]:
    return tensor.read()


def _from_subclass(make: type[LazyTensor], _: type, arguments: Any, state: Any) -> NDArray[Any]:
    return make(*arguments).read()


_LAZY_VIEWS: dict[str, Callable[[NDArray[Any]], Any]] = {"neg": np.negative, "conj": np.conj}
_READERS: dict[str, Callable[..., NDArray[Any]]] = {
    "_rebuild_tensor": _strided,
    "_rebuild_tensor_v2": _dense_v2,
    "_rebuild_tensor_v3": _dense_v3,
    "_rebuild_qtensor": _quantized,
    "_rebuild_sparse_tensor": _sparse,
    "_reconstruct": _numpy_array,
    "_frombuffer": _numpy_buffer,
    "Parameter": _wrapped,
    "Variable": _wrapped,
    "_rebuild_parameter": _wrapped,
    "_rebuild_parameter_with_state": _wrapped,
    "_rebuild_device_tensor_from_cpu_tensor": _wrapped,
    "_rebuild_device_tensor_from_numpy": _wrapped,
    "_rebuild_xla_tensor": _wrapped,
    "_rebuild_from_type": _from_subclass,
    "_rebuild_from_type_v2": _from_subclass,
}
_SAVE_IT_PLAIN = "which is not supported. Load the file in PyTorch, and save plain tensors."
_UNREADABLE = {
    "_rebuild_meta_tensor_no_storage": "was saved from the meta device, so it has no values. "
    "Save the model from a device that holds them.",
    "_rebuild_wrapper_subclass": f"is of a tensor subclass with its own storage, {_SAVE_IT_PLAIN}",
    "ScriptObject": f"is packed for a quantized kernel, {_SAVE_IT_PLAIN}",
}
