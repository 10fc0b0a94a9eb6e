"""Reads the arrays of a `torch.save` file, without PyTorch and without running anything in it.

The file is a pickle. Every class and function that it names is replaced by an inert stand-in, so a
checkpoint that also holds foreign objects still opens, and nothing is imported or called.
"""

import io
import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from neutral_train.errors import CheckpointError
from neutral_train.weights._bfloat16 import from_bfloat16

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_TYPES = {
    "DoubleStorage": "<f8",
    "FloatStorage": "<f4",
    "HalfStorage": "<f2",
    "BFloat16Storage": "<u2",
    "LongStorage": "<i8",
    "IntStorage": "<i4",
    "ShortStorage": "<i2",
    "CharStorage": "i1",
    "ByteStorage": "u1",
    "BoolStorage": "?",
    "ComplexFloatStorage": "<c8",
    "ComplexDoubleStorage": "<c16",
}


class StandIn:
    """Takes whatever pickle does to an object. It keeps the state, to look for weights in."""

    state: Any = None

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def _ignore(self, *args: object) -> None:
        pass

    __call__ = __setitem__ = append = extend = add = _ignore


@dataclass
class _Storage:
    kind: str
    key: str
    content: bytes = b""
    archive: tuple[Path, str] | None = None  # Where the content is, if it has not been read.

    def values(self) -> NDArray[Any]:
        if self.archive is not None:
            with zipfile.ZipFile(self.archive[0]) as archive:
                self.content = archive.read(self.archive[1])
            self.archive = None
        return np.frombuffer(self.content, _STORAGE_TYPES[self.kind])


@dataclass
class Tensor:
    """A view of a storage. It is read only if it is wanted: optimizer state is large."""

    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def read(self) -> NDArray[Any]:
        flat = self.storage.values()
        if math.prod(self.shape) == 0:
            view = np.empty(self.shape, flat.dtype)
        else:
            last = self.offset + sum(
                (n - 1) * s for n, s in zip(self.shape, self.strides, strict=True)
            )
            if min(self.offset, *self.shape, *self.strides, 0) < 0 or last >= len(flat):
                raise ValueError("a tensor lies outside its storage")
            size = flat.itemsize
            strides = [stride * size for stride in self.strides]
            view = np.ndarray(self.shape, flat.dtype, flat, self.offset * size, strides)
        return from_bfloat16(view) if self.storage.kind == "BFloat16Storage" else view


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], storages: dict[str, _Storage]) -> None:
        super().__init__(file, encoding="latin1")  # Files from Python 2 hold byte strings.
        self._storages = storages

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *_: Tensor(
                storage, offset, shape, strides
            )
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if (module, name) == ("torch._tensor", "_rebuild_from_type_v2"):  # A tensor's subclass.
            return lambda rebuild, kind, arguments, state: rebuild(*arguments)
        return type(name, (StandIn,), {})

    def persistent_load(self, identity: Any) -> Any:
        if identity[0] != "storage":  # Old files name the class of a saved module like this.
            return identity[1]
        kind, key = identity[1].__name__, str(identity[2])
        if kind not in _STORAGE_TYPES:
            return StandIn()
        return self._storages.setdefault(key, _Storage(kind, key))


def read_pth(path: Path) -> Any:
    """Return what was saved, with `Tensor` for each tensor and `StandIn` for other objects."""
    with path.open("rb") as file:
        if file.read(2) == b"PK":
            return _read_archive(path)
        file.seek(0)
        return _read_legacy(file, path)


def _read_archive(path: Path) -> Any:
    storages: dict[str, _Storage] = {}
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        index = next((name for name in names if name.endswith("/data.pkl")), None)
        if index is None:
            raise CheckpointError(f"{path} is a zip file, but not one from torch.save. Unpack it.")
        folder = index.removesuffix("data.pkl")
        if f"{folder}constants.pkl" in names:
            raise CheckpointError(
                f"{path} is a TorchScript archive. Load it with torch.jit.load, and pass its "
                "state_dict() instead."
            )
        saved = _Unpickler(io.BytesIO(archive.read(index)), storages).load()
    for storage in storages.values():
        storage.archive = (path, f"{folder}data/{storage.key}")
    return saved


def _read_legacy(file: IO[bytes], path: Path) -> Any:
    """Before PyTorch 1.6: five pickles, then the storages."""
    storages: dict[str, _Storage] = {}
    if _Unpickler(file, storages).load() != _LEGACY_MAGIC:
        raise CheckpointError(f"{path} is a pickle, but not one from torch.save.")
    _, _, saved, keys = (_Unpickler(file, storages).load() for _ in range(4))
    file_size = path.stat().st_size
    for key in keys:
        storage = storages[str(key)]
        size = (
            struct.unpack("<Q", file.read(8))[0] * np.dtype(_STORAGE_TYPES[storage.kind]).itemsize
        )
        if size > file_size - file.tell():
            raise EOFError("it ends before its last array does")
        storage.content = file.read(size)
    return saved
