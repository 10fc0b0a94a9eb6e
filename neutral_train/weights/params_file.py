"""Reads MXNet's .params files without MXNet. No size in a file is believed before it is checked."""

import math
import struct
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from neutral_train.errors import CheckpointError
from neutral_train.weights.dtypes import decode, stored_as

MAGIC = struct.pack("<Q", 0x112)

_VERSION_1, _VERSION_2, _VERSION_3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_DENSE, _ROW_SPARSE, _CSR = 0, 1, 2
_TYPES = (  # In the order of their codes.
    *("float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool"),
    *("int16", "uint16", "uint32", "uint64", "bfloat16"),
)
_MAX_AXES = 32


def read_params(path: Path) -> dict[str, NDArray[Any]]:
    with path.open("rb") as file:
        reader = _ParamsReader(file, path)
        if reader.take(16)[:8] != MAGIC:
            raise reader.damaged("it does not start as one")
        arrays = [reader.array() for _ in range(reader.count())]
        names = [reader.take(reader.number("Q")) for _ in range(reader.count())]
    if arrays and not names:
        raise CheckpointError(f"{path} holds arrays without names. Save them as a dict.")
    if len(names) != len(arrays):
        raise reader.damaged(f"it has {len(arrays)} arrays and {len(names)} names")
    pairs = zip(names, arrays, strict=True)
    return {name.decode(errors="replace"): array for name, array in pairs if array is not None}


class _ParamsReader:
    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file = file
        self._path = path
        self._left = path.stat().st_size

    def damaged(self, reason: str) -> CheckpointError:
        return CheckpointError(f"{self._path} is not a whole MXNet .params file: {reason}.")

    def sparse(self, form: str) -> CheckpointError:
        return CheckpointError(
            f"{self._path} holds a sparse array {form}. Save it again after tostype('default')."
        )

    def take(self, size: int) -> bytes:
        if size > self._left:
            raise self.damaged(f"it promises {size} more bytes, and has {self._left}")
        self._left -= size
        return self._file.read(size)

    def number(self, code: str) -> int:
        return int(struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0])

    def count(self) -> int:
        count = self.number("Q")
        if 4 * count > self._left:
            raise self.damaged(f"it promises {count} entries in {self._left} bytes")
        return count

    def shape(self, rank: int, code: str = "q") -> tuple[int, ...]:
        if rank > _MAX_AXES:
            raise self.damaged(f"an array has {rank} axes")
        shape = tuple(self.number(code) for _ in range(rank))
        if any(not 0 <= length < 2**40 for length in shape):
            raise self.damaged(f"an array has the shape {shape}")
        return shape

    def values(self, type_code: int, shape: tuple[int, ...]) -> NDArray[Any]:
        if not 0 <= type_code < len(_TYPES):
            raise self.damaged(f"an array has the unknown type {type_code}")
        dtype = stored_as(_TYPES[type_code])
        content = self.take(math.prod(shape) * dtype.itemsize)
        try:
            values = np.frombuffer(content, dtype).reshape(shape)
        except ValueError:  # Empty, with other axes too long for NumPy.
            raise self.damaged(f"an array has the shape {shape}") from None
        return decode(values, _TYPES[type_code])

    def array(self) -> NDArray[Any] | None:
        version = self.number("I")
        storage = self.number("i") if version in (_VERSION_2, _VERSION_3) else _DENSE
        if storage == _CSR:
            raise self.sparse("in CSR form")
        if storage not in (_DENSE, _ROW_SPARSE):
            raise self.damaged(f"an array has the unknown storage type {storage}")
        if storage == _ROW_SPARSE:  # The stored shape. MXNet may write it before it is final.
            self.shape(self.number("i"))
        if version in (_VERSION_1, _VERSION_2, _VERSION_3):
            rank = self.number("i")
            shape = self.shape(rank)
        else:  # The oldest files have no version, and start with the rank.
            rank, shape = version, self.shape(version, "I")
        if rank < 0 or (rank == 0 and version != _VERSION_3):  # A placeholder with no values.
            return None
        self.take(8)  # The device that it was on.
        type_code = self.number("i")
        if storage == _DENSE:
            return self.values(type_code, shape)
        return self._row_sparse(type_code, shape)

    def _row_sparse(self, type_code: int, shape: tuple[int, ...]) -> NDArray[Any]:
        index_type, index_shape = self.number("i"), self.shape(self.number("i"))
        rows = self.values(type_code, (*index_shape[:1], *shape[1:]))
        self.values(index_type, index_shape)
        if rows.shape != shape:  # `save_parameters` stores every row, in order.
            raise self.sparse("with rows left out")
        return rows
